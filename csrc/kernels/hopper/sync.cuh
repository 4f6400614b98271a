// Hopper's barriers and fences, under plain names.
#pragma once

#include <cstdint>

#include "core/map_plan.h"

namespace fused_ops::hopper {

using SharedAddress = uint32_t;  // A byte offset into this block's shared memory.

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// The shuffle shows the compiler that the whole warp agrees, as TMA and WGMMA operands must.
__device__ __forceinline__ int warp() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

// True in one lane of the warp, the same one every time.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Orders the ordinary accesses to shared memory that this thread has made, or has waited for,
// before later ones by TMA or by the tensor cores. Both of those use the *async proxy*.
__device__ __forceinline__ void fence_before_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for every thread of the cluster, and makes new Barriers visible to it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A barrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  static constexpr int kBytes = 8;
  SharedAddress address;

  __device__ __forceinline__ Barrier operator[](int index) const {
    return {address + index * kBytes};
  }

  __device__ __forceinline__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ __forceinline__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has just ended.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred ended; retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "  @!ended bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of buffers, with the parity of the lap.
template <int kSlots>
struct RingPosition {
  uint32_t slot = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip(uint32_t count) {
    parity ^= (slot + count) / kSlots % 2;
    slot = (slot + count) % kSlots;
  }
};

// Passes the turn at the tensor cores around the consumers, on hardware barriers 1 and up.
template <int kConsumerThreads>
struct PingPong {
  static __device__ __forceinline__ void await(int consumer) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * kConsumerThreads) : "memory");
  }

  static __device__ __forceinline__ void pass_to(int consumer) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + consumer), "n"(2 * kConsumerThreads) : "memory");
  }
};

}  // namespace fused_ops::hopper
