// act(gate) * (value + offset) and its gradients, for one element.
#pragma once

#include <limits>

#include "math/activations.h"

namespace fused_ops::math {

struct GateOptions {
  int activation;  // A position in Activations.
  double limit = std::numeric_limits<double>::infinity();
  double offset = 0;

  bool is_plain() const { return std::isinf(limit) && offset == 0; }
};

// kPlain leaves out the limit and the offset, which few models use.
template <class Activation, Precision P, bool kPlain>
struct Gate {
  using R = Real<P>;
  R limit, offset;

  FUSED_OPS_INLINE R bounded_gate(R gate) const { return kPlain ? gate : at_most(gate, limit); }

  FUSED_OPS_INLINE R multiplier(R value) const {
    return kPlain ? value : clamp_magnitude(value, limit) + offset;
  }

  // Multiplies rather than selects, so that a gradient that is not finite stays so.
  FUSED_OPS_INLINE R through_clamp(R slope, R input) const {
    return kPlain ? slope : slope * (input > limit ? R(0) : R(1));
  }

  FUSED_OPS_INLINE R forward(R gate, R value) const {
    return Activation::template value<P>(bounded_gate(gate)) * multiplier(value);
  }

  // The gradients of gate and value, then the forward's result.
  FUSED_OPS_INLINE Array<R, 3> backward_and_product(R gate, R value, R grad) const {
    const Evaluation<R> act = Activation::template evaluate<P>(bounded_gate(gate));
    // Half a slope is below 1 (relu2 aside), so this order overflows only where the result does.
    const R half_slope = through_clamp(act.slope, gate) * R(0.5);
    return {half_slope * multiplier(value) * grad * 2,
            through_clamp(act.value, std::abs(value)) * grad, act.value * multiplier(value)};
  }

  FUSED_OPS_INLINE Array<R, 2> backward(R gate, R value, R grad) const {
    const Array<R, 3> all = backward_and_product(gate, value, grad);
    return {all[0], all[1]};
  }
};

template <class Gate>
struct GateForward {
  using R = typename Gate::R;
  Gate gate;

  FUSED_OPS_INLINE Array<R, 1> operator()(R g, R value) const { return {gate.forward(g, value)}; }
};

template <class Gate>
struct GateBackward {
  using R = typename Gate::R;
  Gate gate;

  FUSED_OPS_INLINE Array<R, 2> operator()(R g, R value, R grad) const {
    return gate.backward(g, value, grad);
  }
};

// Calls visit(gate) with the Gate for these options.
template <Precision P, class Visitor>
void visit_gate(const GateOptions& options, Visitor&& visit) {
  visit_type(Activations{}, options.activation, [&]<class Activation>() {
    const Real<P> limit = options.limit, offset = options.offset;
    // In float64 the clamp costs too little to earn kernels of its own.
    if constexpr (P != Precision::k64) {
      if (options.is_plain()) return visit(Gate<Activation, P, true>{limit, offset});
    }
    visit(Gate<Activation, P, false>{limit, offset});
  });
}

// Calls visit<T, Activation>() for a 16-bit dtype and a position in Activations.
template <class Visitor>
void visit_half_and_activation(DType dtype, int activation, Visitor&& visit) {
  visit_dtype(Types<Half, BFloat16>{}, dtype, [&]<class T>() {
    visit_type(Activations{}, activation,
               [&]<class Activation>() { visit.template operator()<T, Activation>(); });
  });
}

}  // namespace fused_ops::math
