#include "ops/common/low_rank.h"

#include <algorithm>

#include "shim/device.h"

namespace fused_ops {
namespace {

// Our kernel reads the wide matrix again for each step of the rank, from the L2 cache. Beyond two
// steps it is only faster where it saves a pass for a mask, or where launches are the main cost.
constexpr int64_t kNarrowRank = 32, kLargestNarrowRank = 64, kSmallMatrix = 1 << 22;

// Whether the kernels for Ampere can read or write a matrix of this size and layout.
bool suits_mma(const Matrix& m, Device device) {
  constexpr int64_t kLargestSize = 1 << 24;  // Grids, and indices of 32 bits, have room to spare.
  return m && is_half(m.buffer.dtype) && m.packs_into(8) && std::min(m.rows, m.columns) > 0 &&
         std::max(m.rows, m.columns) <= kLargestSize && info_of(device).runs_ampere_code;
}

bool suits_mma(const OptionalTensor& mask) {
  return !mask || (mask->is_contiguous() && matrix_of(mask).packs_into(8));
}

bool suits_narrow_kernel(const NarrowOperands& o) {
  const int64_t rank = std::max(o.low.columns, o.terms.columns);
  const bool is_faster =
      rank <= kNarrowRank || o.mask || o.wide.rows * o.wide.columns <= kSmallMatrix;
  return is_faster && rank > 0 && rank <= kLargestNarrowRank &&
         suits_mma(o.wide, o.wide_tensor->device()) && (!o.mask || suits_mma(*o.mask_tensor)) &&
         o.terms.packs_into(8);
}

// `part` lies inside the tensor.
Tensor alias_of(const Tensor& tensor, const Matrix& part) {
  const int64_t offset = (part.buffer.data - tensor.view().buffer.data) / part.buffer.element_size;
  return tensor.alias(Shape{part.rows, part.columns}, Shape{part.row_stride, part.column_stride},
                      offset);
}

Tensor masked_wide(const NarrowOperands& o) {
  if (!o.mask) return o.wide_tensor->detached();
  Tensor result = empty_rows(*o.wide_tensor, o.wide.columns);
  aten_mul(o.wide_tensor->detached(), **o.mask_tensor, result);
  return result;
}

// Whether our kernel took it.
bool try_to_expand(const Product& adapters, const OptionalTensor& addend, Masks masks,
                   const Tensor& result) {
  Expansion e{matrix_of(adapters.input),
              matrix_of(adapters.weight),
              matrix_of(addend),
              {},
              matrix_of(result)};
  if (addend && addend->rank() == 1) e.addend.row_stride = 0;
  const Device device = result.device();
  if (!suits_mma(e.result, device) || !suits_mma(e.low, device) ||
      !e.up.as_stored().packs_into(8) || !e.addend.packs_into(8) ||
      e.low.columns > kRankStep * Expansion::kMostSteps) {
    return false;
  }
  for (size_t adapter = 0, step = 0; adapter < masks.masks.size(); ++adapter) {
    if (!suits_mma(masks.masks[adapter])) return false;
    for (int64_t i = 0; i < masks.ranks[adapter] / kRankStep; ++i) {
      e.masks[step++] = matrix_of(masks.masks[adapter]).data<uint8_t>();
    }
  }
  on_gpu(device, [&](auto gpu) { expand(gpu, e); });
  return true;
}

Tensor sum_of_masked(const Product& adapters, Masks masks) {
  OptionalTensor total;
  for (int64_t adapter = 0, first = 0; const int64_t rank : masks.ranks) {
    Tensor term = product_of(columns_of(adapters.input, first, rank),
                             transposed(columns_of(adapters.weight, first, rank)));
    if (const OptionalTensor& mask = masks.masks[adapter++]) aten_mul(term, *mask, term);
    total = total ? aten_add(*total, term) : std::move(term);
    first += rank;
  }
  return std::move(*total);
}

ProductSum product_sum_of(std::span<const Product> bases, const Product& adapters,
                          const OptionalTensor& addend) {
  ProductSum sum{.bias = matrix_of(addend)};
  const auto add = [&](const Product& p) {
    sum.inputs.push_back(matrix_of(p.input)), sum.weights.push_back(matrix_of(p.weight));
  };
  std::ranges::for_each(bases, add);
  if (adapters.input.sizes()[1] > 0) add(adapters);
  return sum;
}

LinearPlan plan_for(const ProductSum& sum, Device device) {
  if (sum.inputs.empty() || sum.inputs.size() > ProductSum::kMostPairs || sum.bias.rows > 1) {
    return {"it needs at most three layers, and a vector as the bias"};
  }
  return plan_product_sum(sum.inputs, sum.weights, sum.bias, hopper_multiprocessors(device));
}

}  // namespace

Tensor shaped_like(const Tensor& model, const Tensor& matrix) {
  Shape sizes(model.sizes().begin(), model.sizes().end());
  sizes.back() = std::max<int64_t>(matrix.view().strides[0], 1);
  const Shape strides = dense_strides(sizes, {});
  sizes.back() = matrix.sizes()[1];
  return matrix.alias(sizes, strides);
}

void multiply_narrow(std::span<const NarrowOperands> operands, std::vector<Conversion> others,
                     OptionalTensor* copy) {
  if (operands.empty()) return;
  const Tensor& first = *operands[0].wide_tensor;
  if (std::ranges::all_of(operands, suits_narrow_kernel)) {
    std::vector<NarrowProducts> products(operands.begin(), operands.end());
    if (copy) products[0].copy = matrix_of(copy->emplace(empty_rows(first, first.sizes()[1])));
    return on_gpu(first.device(), [&](auto gpu) { narrow_products(gpu, products, others); });
  }

  Tensors unscaled;
  const auto multiply = [&](const Tensor& left, const Tensor& right, const Matrix& to,
                            double scale) {
    others.push_back({matrix_of(unscaled.emplace_back(product_of(left, right))), to, scale});
  };
  for (const NarrowOperands& o : operands) {
    const Tensor wide = masked_wide(o);
    if (o.factor_tensor) {
      multiply(wide, alias_of(*o.factor_tensor, o.factor).to(wide.dtype()), o.low, o.low_scale);
    }
    if (o.terms_tensor) {
      const Tensor terms = alias_of(*o.terms_tensor, o.terms.slice_columns(0, o.outer.columns));
      multiply(transposed(wide), terms, o.outer, o.outer_scale);
    }
  }
  on_device(first.device(), [&](auto backend) { convert(backend, others); });
}

const char* product_sum_obstacle(std::span<const Product> bases, const Product& adapters,
                                 const OptionalTensor& addend) {
  return plan_for(product_sum_of(bases, adapters, addend), adapters.input.device()).obstacle;
}

Tensor sum_products(std::span<const Product> bases, const Product& adapters,
                    const OptionalTensor& addend, Masks masks) {
  const bool is_masked = std::ranges::any_of(masks.masks, &OptionalTensor::has_value);
  Tensor result =
      empty_matrix(adapters.input, adapters.input.sizes()[0], adapters.weight.sizes()[0]);
  if (result.numel() == 0) return result;

  if (adapters.input.sizes()[1] == 0 && bases.size() == 1) {
    aten_linear(bases[0].input, bases[0].weight, addend, result);
    return result;
  }
  ProductSum sum = product_sum_of(bases, adapters, addend);
  if (const LinearPlan plan = plan_for(sum, result.device());
      plan.is_fused() && !is_masked && !bases.empty()) {
    sum.result = matrix_of(result);
    on_gpu(result.device(), [&](auto gpu) { fused_product_sum(gpu, plan.tile, sum); });
    return result;
  }

  // The small term is rounded first. Each base product then adds to it before it rounds.
  if (!try_to_expand(adapters, addend, masks, result)) {
    if (is_masked) {
      result = sum_of_masked(adapters, masks);
    } else if (addend) {
      aten_addmm(*addend, adapters.input, transposed(adapters.weight), result);
    } else {
      aten_mm(adapters.input, transposed(adapters.weight), result);
    }
  }
  for (const Product& base : bases) aten_addmm(result, base.input, transposed(base.weight), result);
  return result;
}

}  // namespace fused_ops
