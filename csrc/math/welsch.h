// The Welsch loss 1 - exp(-z^2), where z = (input - target) / beta, for one element.
#pragma once

#include "math/primitives.h"

namespace fused_ops::math {

template <class R_>
struct WelschLoss {
  using R = R_;
  R inverse_beta;

  explicit WelschLoss(double beta) : inverse_beta(1 / beta) {}

  FUSED_OPS_INLINE Array<R, 1> operator()(R input, R target) const {
    const R z = (input - target) * inverse_beta;
    return {one_minus_exp(z * z)};
  }
};

template <class R_>
struct WelschGradients {
  using R = R_;
  R inverse_beta, scale;

  WelschGradients(double beta, double factor) : inverse_beta(1 / beta), scale(2 * factor / beta) {}

  FUSED_OPS_INLINE Array<R, 2> operator()(R input, R target, R grad) const {
    // exp(-z^2) is zero well before 30, so the clamp only keeps inf * 0 out.
    const R z = clamp_magnitude((input - target) * inverse_beta, R(30));
    const R input_grad = z * exp2_nonpositive(z * z * R(-kLog2E)) * scale * grad;
    return {input_grad, -input_grad};
  }
};

}  // namespace fused_ops::math
