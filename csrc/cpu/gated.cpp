#include "api/gated.h"

#include "cpu/common/map.h"

namespace fused_ops {

void gated_forward(Cpu, const Loop& loop, const math::GateOptions& options) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    math::visit_gate<kPrecisionOf<T>>(options, [&]<class Gate>(Gate gate) {
      cpu::map<2, 1>(loop, math::GateForward<Gate>{gate});
    });
  });
}

void gated_backward(Cpu, const Loop& loop, const math::GateOptions& options) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    math::visit_gate<kPrecisionOf<T>>(options, [&]<class Gate>(Gate gate) {
      cpu::map<3, 2>(loop, math::GateBackward<Gate>{gate});
    });
  });
}

}  // namespace fused_ops
