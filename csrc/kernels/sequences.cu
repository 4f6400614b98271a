#include "api/sequences.h"
#include "kernels/common/launch.cuh"

namespace fused_ops {
namespace cuda {

__global__ void mark_invalid_bounds_kernel(const Sequences sequences, uint16_t* result,
                                           int64_t count) {
  await_earlier_kernels();
  bool is_valid = true;
  for (int64_t i = threadIdx.x; i <= sequences.count; i += blockDim.x) {
    is_valid &= sequences.is_valid(i);
  }
  if (__syncthreads_and(is_valid)) return;
  // With all its bits set, a float of any size is a NaN.
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) result[i] = 0xffff;
}

}  // namespace cuda

void mark_invalid_bounds(Gpu gpu, const Sequences& sequences, Buffer result, int64_t elements) {
  cuda::launch(gpu, cuda::mark_invalid_bounds_kernel, {1, 256}, sequences,
               reinterpret_cast<uint16_t*>(result.data), elements * result.element_size / 2);
}

}  // namespace fused_ops
