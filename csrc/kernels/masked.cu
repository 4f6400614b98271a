#include "api/masked.h"
#include "kernels/common/sum.cuh"
#include "math/masked.h"

namespace fused_ops {
namespace cuda {

template <class T>
struct Select {
  __device__ Array<T, 1> operator()(T if_set, T if_clear, uint8_t mask) const {
    return {mask ? if_set : if_clear};
  }
};

}  // namespace cuda

using cuda::Operands;

void select_bits(Gpu gpu, const Loop& loop) {
  constexpr int kBytes = 2 * cuda::kMapBytes;  // The source row and the mask come from cache.
  // Up to here the time is all latency, which is least with one pack for each thread.
  constexpr int64_t kFewElements = 1 << 16;
  visit_bits(loop.operands[0].element_size, [&]<class T>() {
    using Plain = Operands<Types<T, T, uint8_t>, Types<T>>;
    if (element_count(loop.axes) <= kFewElements) {
      return cuda::map<Plain, /*kBytes=*/1>(gpu, loop, cuda::Select<T>{});
    }
    using MaskedRows = Operands<Types<T, T, cuda::Uniform<uint8_t>>, Types<T>>;
    if (cuda::map_if_packed<MaskedRows, kBytes>(gpu, loop, cuda::Select<T>{})) return;
    cuda::map<Plain, kBytes>(gpu, loop, cuda::Select<T>{});
  });
}

void mask_and_sum(Gpu gpu, const Loop& loop) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    cuda::sum_along_axis<Operands<Types<T, uint8_t>, Types<T>>, T>(
        gpu, loop, math::MaskedGradient<RealOf<T>>{}, 1);
  });
}

}  // namespace fused_ops
