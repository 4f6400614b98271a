// An activation alone, and its gradient, for one element.
#pragma once

#include "math/activations.h"

namespace fused_ops::math {

// For adding up partial sums.
template <class R_>
struct Identity {
  using R = R_;

  FUSED_OPS_INLINE Array<R, 1> operator()(R x) const { return {x}; }
};

template <class Activation, Precision P>
struct Activate {
  using R = Real<P>;

  FUSED_OPS_INLINE Array<R, 1> operator()(R x) const { return {Activation::template value<P>(x)}; }
};

template <class Activation, Precision P>
struct ActivationGradient {
  using R = Real<P>;

  FUSED_OPS_INLINE Array<R, 1> operator()(R x, R grad) const {
    return {Activation::template evaluate<P>(x).slope * grad};
  }
};

// By the position of `approximate` in {"none", "tanh"}.
using Gelus = Types<Gelu, GeluTanh>;

}  // namespace fused_ops::math
