#include "kernels/gelu_sum.h"

#include "cpu/sum.h"
#include "math/unary.h"

namespace fused_ops {

void gelu_sum_forward(Cpu, const Loop& loop, int gelu) {
  visit_float(loop.operands[1].dtype, [&]<class Sum>() {
    visit_type(math::Gelus{}, gelu, [&]<class Gelu>() {
      cpu::sum<1, 0>(loop, math::Activate<Gelu, kPrecisionOf<Sum>>{}, 1);
    });
  });
}

void gelu_sum_backward(Cpu, const Loop& loop, int gelu) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    visit_type(math::Gelus{}, gelu, [&]<class Gelu>() {
      cpu::map<2, 1>(loop, math::ActivationGradient<Gelu, kPrecisionOf<T>>{});
    });
  });
}

}  // namespace fused_ops
