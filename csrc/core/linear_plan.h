// The rule that sends a linear operator to one of our matrix kernels, or to cuBLAS and an
// elementwise kernel. docs/linear_kernel.md explains it. It is plain C++, so that it can be tested
// without a GPU.
#pragma once

#include <span>

#include "core/matrix.h"

namespace fused_ops {

// The part of the output that one cluster of blocks computes at a time.
struct Tile {
  int rows, columns, blocks;

  bool operator==(const Tile&) const = default;
};

constexpr Tile kSmallTile{64, 64, 1}, kUsualTile{256, 64, 2}, kDeepTile{256, 128, 2};
constexpr Tile kBackwardTile{256, 128, 2}, kActivatedTile{256, 128, 2};
constexpr Tile kWideSumTile{256, 256, 2}, kNarrowSumTile{256, 128, 2};

struct LinearPlan {
  const char* obstacle;  // Empty, or why no matrix kernel of ours is used, for users to read.
  Tile tile{};

  bool is_fused() const { return *obstacle == '\0'; }
};

// Whether gated_mlp should copy its weights to a width that is a multiple of 8. Our kernels need
// such a width, and cuBLAS is slow without it.
constexpr bool pays_to_pad(int64_t rows, int64_t features, int64_t width) {
  return rows >= 512 && features % 8 == 0 && double(rows) * features * width >= 0x1p32;
}

// Whether the Hopper kernel can read or write a matrix of 16-bit elements.
bool suits_tma(const Matrix& matrix);

constexpr int kFewRows = 16;
constexpr Tile kFewRowsTile{kFewRows, 8, 1};

// Whether the kernel for few rows should multiply these, which comes before any plan.
bool suits_few_rows(const Matrix& x, std::initializer_list<Matrix> weights);

// `multiprocessors` is 0 on a device that does not run our Hopper code.
LinearPlan plan_projection(const Matrix& x, const GateAndValue& weights, const GateAndValue& biases,
                           bool interleaved, int multiprocessors);

// For the sum of each input times its weight, which is transposed as in F.linear. The weights may
// all be stored by columns instead.
LinearPlan plan_product_sum(std::span<const Matrix> inputs, std::span<const Matrix> weights,
                            const Matrix& bias, int multiprocessors);

// For linear_act. The weight may be stored by columns.
LinearPlan plan_activated_projection(const Matrix& x, const Matrix& weight, const Matrix& bias,
                                     int multiprocessors);

// For the backward of gated_mlp and of mlp, where `grad` belongs to the result. Only the kernel of
// mlp takes a weight that is stored by columns.
LinearPlan plan_gate_gradients(const Matrix& grad, const Matrix& out_weight, int multiprocessors,
                               bool takes_columns = false);

}  // namespace fused_ops
