// Launches a kernel so that its start-up overlaps the end of the kernel before it.
#pragma once

#include <cstdint>

#include "api/runtime.h"
#include "core/backend.h"

namespace fused_ops::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kIsHopperCode = true;
#else
constexpr bool kIsHopperCode = false;
#endif

#if __CUDA_ARCH__ >= 800
constexpr bool kIsAmpereCode = true;  // Or that of a later generation.
#else
constexpr bool kIsAmpereCode = false;
#endif

// Waits for the kernels before this one in the stream. Every kernel must call this before it reads
// or writes global memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring a line of memory into the L2 cache, while earlier kernels may still run. That is
// safe even if they write to it, since all their writes pass through that cache.
__device__ __forceinline__ void prefetch_before_waiting([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  uint32_t cluster = 1;  // Blocks in a cluster, along x.
  // Blocks that start while the kernel before still runs crowd onto the first free multiprocessors.
  // That slows a kernel of few, long blocks.
  bool starts_early = true;
};

// Looked up at run time, so that the library does not link the driver.
void* driver_function(const char* name);

// The current context's id, which no other ever has. It makes sure that the thread has a context.
uint64_t current_context();

// Lets a kernel have its shared memory, and says how many of its clusters run at once. Both hold
// for the current context, which may have only a part of the device.
int resident_clusters(const void* kernel, Grid grid);

inline cudaLaunchAttribute cluster_attribute(const Grid& grid) {
  return {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {grid.cluster, 1, 1}}};
}

template <class... Parameters>
void launch(Gpu gpu, void (*kernel)(Parameters...), Grid grid, const Parameters&... arguments) {
  cudaLaunchAttribute attributes[2];
  uint32_t count = 0;
  if (grid.starts_early && device_info(gpu.device).overlaps_launches) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster > 1) attributes[count++] = cluster_attribute(grid);
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = size_t(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(gpu.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  const void* pointers[] = {&arguments...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel),
                            const_cast<void**>(pointers)));
}

// For a kernel with over 48 KiB of dynamic shared memory, which it must ask for in each context.
template <class... Parameters>
void launch_with_much_memory(Gpu gpu, void (*kernel)(Parameters...), Grid grid,
                             const Parameters&... arguments) {
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  launch(gpu, kernel, grid, arguments...);
}

}  // namespace fused_ops::cuda
