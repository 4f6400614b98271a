// The kernels for low-rank adapters. docs/lora.md names their matrices.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/linear_plan.h"

namespace fused_ops {

// Each adapter's rank is padded with zeros to a multiple of this: the terms of one multiply.
constexpr int kRankStep = 16;

// `to` gets `scale` times the sum of `parts` matrices, and zeros beyond their edges. Both sides may
// have any strides, and any floating dtype but that float64 goes only with itself. Several parts
// are for the GPU alone. They must be float32, in rows that are padded to 16 bytes.
struct Conversion {
  Matrix from, to;
  double scale = 1;
  int64_t parts = 1, part_stride = 0;
};

void convert(Cpu, std::span<const Conversion> conversions);
void convert(Gpu, std::span<const Conversion> conversions);

// One pass over a wide matrix, for up to two products that are only as wide as an adapter's rank.
struct NarrowProducts {
  Matrix wide;
  Matrix mask;  // Optional, and contiguous. An element of `wide` counts as zero where it is false.

  // Optional: low = low_scale * wide * factor. `factor` may have any floating dtype and strides.
  Matrix factor, low;
  double low_scale = 1;

  // Optional: outer = outer_scale * wide' * terms. `outer` may have any floating dtype and strides.
  Matrix terms, outer;
  double outer_scale = 1;

  Matrix copy;  // Optional, and contiguous. It gets `wide` without the mask.
};

// For 16-bit matrices of equal height, on Ampere and later. All must ask for the same products, and
// for both only without masks. The launch that finishes them also does the `others`.
void narrow_products(Gpu gpu, std::span<const NarrowProducts> products,
                     std::span<const Conversion> others);

// result = addend + low * up', where each step of the rank may have a mask of its own.
struct Expansion {
  static constexpr int kMostSteps = 16;

  Matrix low, up;                             // The rows or the columns of `up` are dense.
  Matrix addend;                              // Optional. For a bias, its row stride is 0.
  Array<const uint8_t*, kMostSteps> masks{};  // Each is null, or contiguous like the result.
  Matrix result;
};

// For 16-bit matrices with aligned rows, on Ampere and later.
void expand(Gpu gpu, const Expansion& expansion);

// result = bias + the sum of input * weight', over several pairs.
struct ProductSum {
  static constexpr int kMostPairs = 4;

  SmallVector<Matrix, kMostPairs> inputs, weights;  // All weights' rows are dense, or all columns.
  Matrix bias, result;
};

// On Hopper alone, for what core/linear_plan.h allows.
void fused_product_sum(Gpu gpu, Tile tile, const ProductSum& sum);

}  // namespace fused_ops
