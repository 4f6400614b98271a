#include "ops/common/low_rank.h"

#include <algorithm>
#include <cstdlib>

#include "shim/device.h"

namespace fused_ops {
namespace {

// Our kernel reads the wide matrix again for each step of the rank, from the L2 cache.
constexpr int64_t kLargestNarrowRank = 64;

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
  if (getenv("X_BLAS")) return false;
  const int64_t rank = (o.low ? o.low : o.terms)->sizes()[1];
  return suits_mma(matrix_of(o.wide), o.wide.device()) && suits_mma(o.mask) && rank > 0 &&
         rank <= kLargestNarrowRank && matrix_of(o.terms).packs_into(8);
}

Tensor masked(const Tensor& matrix, const OptionalTensor& mask) {
  if (!mask) return matrix.detached();
  Tensor result = empty_matrix(matrix, matrix.sizes()[0], matrix.sizes()[1]);
  aten_mul(matrix.detached(), *mask, result);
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
  if (getenv("X_NO_EXPAND")) return false;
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

}  // namespace

void multiply_narrow(std::span<const NarrowOperands> operands, std::vector<Conversion> others,
                     OptionalTensor* copy) {
  if (operands.empty()) return;
  const Tensor& first = operands[0].wide;
  if (std::ranges::all_of(operands, suits_narrow_kernel)) {
    std::vector<NarrowProducts> products;
    for (const NarrowOperands& o : operands) {
      products.push_back({matrix_of(o.wide), matrix_of(o.mask), matrix_of(o.factor),
                          matrix_of(o.low), o.low_scale, matrix_of(o.terms), matrix_of(o.outer),
                          o.outer_scale});
    }
    if (copy) products[0].copy = matrix_of(copy->emplace(empty_rows(first, first.sizes()[1])));
    return on_gpu(first.device(), [&](auto gpu) { narrow_products(gpu, products, others); });
  }

  std::vector<Tensor> unscaled;
  const auto finish = [&](Tensor product, const Tensor& result, double scale) {
    others.push_back({matrix_of(product), matrix_of(result), scale});
    unscaled.push_back(std::move(product));
  };
  for (const NarrowOperands& o : operands) {
    const Tensor wide = masked(o.wide, o.mask);
    if (o.low) finish(product_of(wide, o.factor->detached().to(wide.dtype())), *o.low, o.low_scale);
    if (o.outer) {
      const Tensor terms = columns_of(*o.terms, 0, o.outer->sizes()[1]);
      finish(product_of(transposed(wide), terms), *o.outer, o.outer_scale);
    }
  }
  on_device(first.device(), [&](auto backend) { convert(backend, others); });
}

const char* product_sum_obstacle(std::span<const Product> bases, const Product& adapters,
                                 const OptionalTensor& addend) {
  const ProductSum sum = product_sum_of(bases, adapters, addend);
  if (bases.empty() || sum.inputs.size() > ProductSum::kMostPairs ||
      (addend && addend->rank() > 1)) {
    return "it needs one to three base layers of its own";
  }
  return plan_product_sum(sum.inputs, sum.weights, sum.bias,
                          hopper_multiprocessors(adapters.input.device()))
      .obstacle;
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
  if (!is_masked && *product_sum_obstacle(bases, adapters, addend) == '\0') {
    ProductSum sum = product_sum_of(bases, adapters, addend);
    sum.result = matrix_of(result);
    on_gpu(result.device(), [&](auto gpu) { fused_product_sum(gpu, sum); });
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
