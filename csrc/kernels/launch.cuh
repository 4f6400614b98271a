// Launches a kernel so that its start-up overlaps the end of the kernel before it.
#pragma once

#include "core/backend.h"
#include "kernels/runtime.h"

namespace fused_ops::cuda {

// Every kernel must call this before it reads or writes global memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  dim3 blocks;
  dim3 threads;
};

template <class... Parameters>
void launch(Gpu gpu, void (*kernel)(Parameters...), Grid grid, const Parameters&... arguments) {
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .stream = static_cast<cudaStream_t>(gpu.stream),
                                  .attrs = &overlap,
                                  .numAttrs = device_info(gpu.device).overlaps_launches};
  const void* pointers[] = {&arguments...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel),
                            const_cast<void**>(pointers)));
}

}  // namespace fused_ops::cuda
