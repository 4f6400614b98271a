// Activations, for host and device. Each has a name, and evaluate<P>(g), which gives its value and
// slope; value<P>(g) may use a cheaper formula. docs/accuracy.md has the bound that they meet.
#pragma once

#include "math/primitives.h"

namespace fused_ops::math {

template <class R>
struct Evaluation {
  R value, slope;
};

template <class Activation>
struct ValueFromEvaluation {
  template <Precision P>
  static FUSED_OPS_INLINE Real<P> value(Real<P> g) {
    return Activation::template evaluate<P>(g).value;
  }
};

// A symmetric distribution's mass below -a, and its density at a.
template <class R>
struct Tail {
  R mass, density;
};

// g * cdf(g), written with the tail at |g| alone, so that nothing cancels. The tail is exactly
// zero from kSaturation on, so clamping there keeps inf * 0 out.
template <class Distribution>
struct SelfGated : ValueFromEvaluation<SelfGated<Distribution>> {
  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Evaluation<R> evaluate(R g) {
    const R a = at_most(std::abs(g), R(Distribution::kSaturation));
    const Tail<R> tail = Distribution::template tail<P>(a);
    const R left_slope = tail.mass - a * tail.density;
    return {at_least(g, R(0)) - a * tail.mass, g < 0 ? left_slope : 1 - left_slope};
  }
};

struct Normal {
  static constexpr double kSaturation = 40;

  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Tail<R> tail(R a) {
    const R bell = exp2_nonpositive(a * a * R(-kLog2E / 2));
    const R density = bell * R(0.3989422804014327);
    if constexpr (P == Precision::k64) {
      return {::erfc(a * 0.7071067811865476) / 2, density};
    } else {
      const R t = reciprocal(1 + kTailScale * a);
      return {t * (P == Precision::k16 ? scaled_tail_16(t) : scaled_tail_32(t)) * bell, density};
    }
  }
};

// The distribution whose cdf is sigmoid(kLinear * g + kCubic * g^3).
template <class Shape>
struct Logistic {
  static constexpr double kSaturation = 800;

  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Tail<R> tail(R a) {
    R exponent = R(-kLog2E * Shape::kLinear), rate = R(Shape::kLinear);
    if constexpr (Shape::kCubic != 0) {
      exponent += R(-kLog2E * Shape::kCubic) * (a * a);
      rate += R(3 * Shape::kCubic) * (a * a);
    }
    const R odds = exp2_nonpositive(exponent * a);
    const R head = reciprocal(1 + odds);
    return {odds * head, odds * head * head * rate};
  }
};

struct Gelu : SelfGated<Normal> {
  static constexpr const char* kName = "gelu";

  template <Precision P>
  static FUSED_OPS_INLINE Real<P> value(Real<P> g) {
    if constexpr (P == Precision::k16) {
      const float a = at_most(std::abs(g), kTailEnd);
      return at_least(g, 0.f) - a * exp2_nonpositive(log2_normal_tail(a));
    } else {
      return evaluate<P>(g).value;
    }
  }
};

// (1 + tanh z) / 2 is sigmoid(2 z).
struct GeluTanh : SelfGated<Logistic<GeluTanh>> {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;
};

struct Silu : SelfGated<Logistic<Silu>> {
  static constexpr const char* kName = "silu";
  static constexpr double kLinear = 1, kCubic = 0;
};

struct QuickGelu : SelfGated<Logistic<QuickGelu>> {
  static constexpr const char* kName = "quick_gelu";
  static constexpr double kLinear = 1.702, kCubic = 0;
};

struct Relu : ValueFromEvaluation<Relu> {
  static constexpr const char* kName = "relu";

  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Evaluation<R> evaluate(R g) {
    const R value = at_least(g, R(0));
    return {value, g > 0 ? R(1) : value};  // There the value is 0 or NaN, as the slope must be.
  }
};

struct SquaredRelu : ValueFromEvaluation<SquaredRelu> {
  static constexpr const char* kName = "relu2";

  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Evaluation<R> evaluate(R g) {
    const R positive = at_least(g, R(0));
    return {positive * positive, 2 * positive};
  }
};

struct Sigmoid : ValueFromEvaluation<Sigmoid> {
  static constexpr const char* kName = "sigmoid";

  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Evaluation<R> evaluate(R g) {
    const R a = at_most(std::abs(g), R(Logistic<Silu>::kSaturation));
    const R exponent = a * R(-kLog2E);
    R odds = exp2_nonpositive(exponent);
    if constexpr (P == Precision::k32) {
      // For large g the slope is the tail alone, and would show the rounding of the exponent.
      const R lost = ::fmaf(a, R(-kLog2E), -exponent) + a * R(R(kLog2E) - kLog2E);
      odds += odds * (lost * R(1 / kLog2E));
    }
    const R head = reciprocal(1 + odds);
    return {g < 0 ? odds * head : head, odds * head * head};
  }
};

// At run time an activation is its position in this list.
using Activations = Types<Gelu, GeluTanh, Silu, QuickGelu, Relu, Sigmoid, SquaredRelu>;

// For operators whose activation is optional.
constexpr int kNoActivation = Activations::kSize;

struct Unchanged : ValueFromEvaluation<Unchanged> {
  template <Precision P, class R = Real<P>>
  static FUSED_OPS_INLINE Evaluation<R> evaluate(R g) {
    return {g, 1};
  }
};

// Calls use(Activation{}) for the one at that position. In a kernel, this spares a kernel for each.
FUSED_OPS_CALLS_EITHER_SIDE
template <class First, class... Rest, class Use>
FUSED_OPS_INLINE void visit_activation(Types<First, Rest...>, int position, Use use) {
  if constexpr (sizeof...(Rest) > 0) {
    if (position != 0) return visit_activation(Types<Rest...>{}, position - 1, use);
  }
  use(First{});
}

// The same where the position may be kNoActivation.
FUSED_OPS_CALLS_EITHER_SIDE
template <class Use>
FUSED_OPS_INLINE void visit_optional_activation(int position, Use use) {
  if (position == kNoActivation) return use(Unchanged{});
  visit_activation(Activations{}, position, use);
}

}  // namespace fused_ops::math
