// The rotary embedding's kernels.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

struct Rotation {
  bool is_adjacent;    // Else a pair has a feature from each half.
  bool is_transposed;  // For the gradient.
  bool is_per_pair;    // Whether the tables end in width / 2 features.
  int64_t width;
};

// One or two loops from make_rows, with one dtype of x, and one of the tables. Either all tensors
// are float64 or none is. Operands: x, cos, sin -> the result, in the dtype of x.
void rotate(Cpu, std::span<const Loop> tensors, const Rotation& rotation);
void rotate(Gpu, std::span<const Loop> tensors, const Rotation& rotation);

}  // namespace fused_ops
