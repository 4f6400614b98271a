#include "api/welsch.h"

#include "cpu/common/sum.h"
#include "math/welsch.h"

namespace fused_ops {

void welsch_elements(Cpu, const Loop& loop, double beta) {
  visit_float(loop.operands[0].dtype,
              [&]<class T>() { cpu::map<2, 1>(loop, math::WelschLoss<RealOf<T>>(beta)); });
}

void welsch_sum(Cpu, const Loop& loop, double beta, double scale) {
  visit_float(loop.operands[0].dtype,
              [&]<class T>() { cpu::sum<2, 0>(loop, math::WelschLoss<RealOf<T>>(beta), scale); });
}

void welsch_backward(Cpu, const Loop& loop, double beta, double scale) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    cpu::map<3, 2>(loop, math::WelschGradients<RealOf<T>>(beta, scale));
  });
}

}  // namespace fused_ops
