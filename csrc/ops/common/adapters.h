// The adapters of layers that share an input, as the private operators get them.
#pragma once

#include "ops/common/checks.h"
#include "ops/common/low_rank.h"

namespace fused_ops {

// An adapter's `a` or `b` has the dtype of x, or is float32 beside 16 bits.
void check_factor(const Checks& checks, const char* name, const Tensor& factor, const Tensor& x);

// It has this shape, and the dtype and the device of x.
void check_matrix(const Checks& checks, const char* name, const Tensor& matrix, int64_t rows,
                  int64_t columns, const Tensor& x);

// Each is absent, or a bool matrix of this shape on the device of x.
void check_masks(const Checks& checks, std::span<const OptionalTensor> masks, size_t count,
                 int64_t rows, int64_t columns, const Tensor& x);

// An adapter computes scale * ((x * mask * boost) a') b'. The boost makes up for the dropout.
struct Adapters {
  Tensors a, b;
  std::vector<double> scales, boosts;
  std::vector<int64_t> counts;  // For each layer: how many of the adapters, in order, are its own.

  void check(const Checks& checks, const Tensor& x, int64_t inputs) const;

  // Of one adapter, and of all.
  int64_t padded_rank(size_t adapter) const {
    return fused_ops::padded_rank(a[adapter].sizes()[0]);
  }
  int64_t total_rank() const;
};

}  // namespace fused_ops
