// The Hopper kernels of linear_act and mlp, for what core/linear_plan.h allows. All matrices have
// one dtype, and a weight may be stored by columns. Elsewhere these operators use the gate's
// kernels.
#pragma once

#include "core/backend.h"
#include "core/linear_plan.h"

namespace fused_ops {

struct ActivatedProjection {
  int activation;  // A position in math::Activations.
  Matrix x, weight, bias, result;
  Matrix projection;  // An optional output, for the backward: the activation's input.
};

void fused_activated_projection(Gpu gpu, const ActivatedProjection& projection);

struct ActivationGradients {
  int activation;
  Matrix projection, projection_grad;
  Matrix activated;   // Optional: recomputed, for the output weight's gradient.
  Matrix strip_sums;  // Optional, dense and float32: the sums of `projection_grad` over strips.
};

// The gradient of the activation's result is grad * out_weight, and is never stored.
void fused_activation_gradients(Gpu gpu, const Matrix& grad, const Matrix& out_weight,
                                const ActivationGradients& gradients);

}  // namespace fused_ops
