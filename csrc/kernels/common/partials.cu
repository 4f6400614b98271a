#include "kernels/common/sum.cuh"
#include "math/unary.h"

namespace fused_ops {

void add_partials(Gpu gpu, const Loop& loop, double scale) {
  visit_float(loop.operands[1].dtype, [&]<class Result>() {
    using R = RealOf<Result>;
    cuda::sum_along_axis<cuda::Operands<Types<R>, Types<>>, Result>(gpu, loop, math::Identity<R>{},
                                                                    scale);
  });
}

}  // namespace fused_ops
