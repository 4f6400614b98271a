// The steps of a linear layer with adapters, forward and backward. Each takes our kernels where
// they suit, and otherwise PyTorch's products. All tensors here are matrices, except a bias.
#pragma once

#include <vector>

#include "api/lora.h"
#include "ops/common/matrices.h"

namespace fused_ops {

constexpr int64_t padded_rank(int64_t rank) { return round_up(rank, kRankStep); }

// With the tensors in which its inputs lie, for PyTorch's products.
struct NarrowOperands : NarrowProducts {
  const Tensor *wide_tensor, *factor_tensor, *terms_tensor;
  const OptionalTensor* mask_tensor;
};

// The `others` are done on the way. If our kernel runs, it also fills `copy` with the first wide
// matrix.
void multiply_narrow(std::span<const NarrowOperands> operands, std::vector<Conversion> others,
                     OptionalTensor* copy = nullptr);

// Gives a matrix with dense rows the leading dimensions of `model`. Autograd would forbid writes to
// such a view if Python made it.
Tensor shaped_like(const Tensor& model, const Tensor& matrix);

// input * weight', as in F.linear.
struct Product {
  const Tensor& input;
  Tensor weight;
};

// The dropout masks of a product of several adapters, with each one's padded rank.
struct Masks {
  std::span<const OptionalTensor> masks;
  std::span<const int64_t> ranks;
};

// The sum of the base layers' products, the adapters' product, and a bias or a whole matrix.
Tensor sum_products(std::span<const Product> bases, const Product& adapters,
                    const OptionalTensor& addend, Masks masks = {});

// Why the Hopper kernel would not compute that sum, if it has no masks. Empty if it would.
const char* product_sum_obstacle(std::span<const Product> bases, const Product& adapters,
                                 const OptionalTensor& addend);

}  // namespace fused_ops
