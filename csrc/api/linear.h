// The linear operators' kernels. All matrices have one dtype, and a bias is a matrix of one row.
#pragma once

#include "core/backend.h"
#include "core/linear_plan.h"

namespace fused_ops {

struct GatedProjection {
  int activation;  // A position in math::Activations.
  Matrix x;
  GateAndValue weights, biases;
  Matrix product;
  GateAndValue projections;  // Optional outputs, for the backward.
  // Optional, on Hopper: the adapters' terms. The gate's columns of `low` come first.
  Matrix low;
  GateAndValue ups;
};

// What the backward of the gate reads and writes, besides the product's gradient.
struct GateGradients {
  int activation;
  GateAndValue projections;
  GateAndValue grads;
  Matrix product;  // Optional: recomputed, for the output weight's gradient.
  // Optional: sums of `grads` over strips of rows, in the type of the arithmetic.
  GateAndValue strip_sums;
};

// These two are for what suits_few_rows() allows.
void few_rows_projection(Gpu gpu, const GatedProjection& projection);
void few_rows_linear(Gpu gpu, const Matrix& x, const Matrix& weight, const Matrix& bias,
                     const Matrix& result);

// On Hopper alone, for what core/linear_plan.h allows.
void fused_projection(Gpu gpu, Tile tile, const GatedProjection& projection);

// The product's gradient is grad * out_weight, plus low_grad * down if that layer has adapters.
struct LastLayerGradient {
  Matrix grad, out_weight, low_grad, down;
};

// On Hopper alone. The product's gradient is never stored.
void fused_gate_gradients(Gpu gpu, const LastLayerGradient& last, const GateGradients& gradients);

// Its strips are four interleaved quarters of each 128 rows.
constexpr int64_t fused_strip_count(int64_t rows) { return 4 * ceil_div(rows, 128); }

// `gradients.product` may be `product_grad` itself.
void gate_gradients(Cpu, const Matrix& product_grad, const GateGradients& gradients);
void gate_gradients(Gpu, const Matrix& product_grad, const GateGradients& gradients);

constexpr int kStripRows = 64;
constexpr int64_t strip_count(int64_t rows) { return ceil_div(rows, kStripRows); }

}  // namespace fused_ops
