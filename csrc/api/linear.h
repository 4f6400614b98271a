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

// On Hopper alone. The product's gradient is `grad` times `out_weight`, and is never stored.
void fused_gate_gradients(Gpu gpu, const Matrix& grad, const Matrix& out_weight,
                          const GateGradients& gradients);

// Its strips are four interleaved quarters of each 128 rows.
constexpr int64_t fused_strip_count(int64_t rows) { return 4 * ceil_div(rows, 128); }

// `gradients.product` may be `product_grad` itself.
void gate_gradients(Cpu, const Matrix& product_grad, const GateGradients& gradients);
void gate_gradients(Gpu, const Matrix& product_grad, const GateGradients& gradients);

constexpr int kStripRows = 64;
constexpr int64_t strip_count(int64_t rows) { return ceil_div(rows, kStripRows); }

}  // namespace fused_ops
