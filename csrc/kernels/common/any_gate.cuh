// A gate that the kernel chooses as it runs, which spares a kernel for each activation.
#pragma once

#include "math/gated.h"

namespace fused_ops::cuda {

struct AnyGate {
  int activation;
  float limit, offset;

  static AnyGate of(const math::GateOptions& o) {
    return {o.activation, float(o.limit), float(o.offset)};
  }

  // Calls use(gate), with the math::Gate for 16-bit results.
  template <class Use>
  __device__ __forceinline__ void visit(Use use) const {
    math::visit_activation(math::Activations{}, activation, [&]<class Activation>(Activation) {
      use(math::Gate<Activation, Precision::k16, false>{limit, offset});
    });
  }
};

}  // namespace fused_ops::cuda
