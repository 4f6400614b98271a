#include "api/welsch.h"
#include "kernels/common/sum.cuh"
#include "math/welsch.h"

namespace fused_ops {

using cuda::Operands;

void welsch_elements(Gpu gpu, const Loop& loop, double beta) {
  visit_float_and_wider(loop.operands[0].dtype, loop.operands[1].dtype, [&]<class A, class B>() {
    cuda::map<Operands<Types<A, B>, Types<B>>>(gpu, loop, math::WelschLoss<RealOf<A>>(beta));
  });
}

void welsch_sum(Gpu gpu, const Loop& loop, double beta, double scale) {
  visit_float_and_wider(loop.operands[0].dtype, loop.operands[1].dtype, [&]<class A, class B>() {
    cuda::sum_everything<Operands<Types<A, B>, Types<>>, A>(
        gpu, loop, math::WelschLoss<RealOf<A>>(beta), scale);
  });
}

void welsch_backward(Gpu gpu, const Loop& loop, double beta, double scale) {
  visit_float_and_wider(loop.operands[0].dtype, loop.operands[1].dtype, [&]<class A, class B>() {
    visit_same_or_wider<B>(loop.operands[2].dtype, [&]<class Grad>() {
      const math::WelschGradients<RealOf<A>> functor(beta, scale);
      using Reduced = Operands<Types<A, B, cuda::Uniform<Grad>>, Types<A, B>>;
      if (cuda::map_if_packed<Reduced>(gpu, loop, functor)) return;
      cuda::map<Operands<Types<A, B, Grad>, Types<A, B>>>(gpu, loop, functor);
    });
  });
}

}  // namespace fused_ops
