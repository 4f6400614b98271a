// A persistent matrix product whose result goes to an epilogue instead of to memory.
//
// One thread of each block, the producer, keeps a ring of stages filled by TMA. The consumers take
// the block's tiles in turn (ping-pong), so that one's epilogue overlaps another's multiplies. The
// blocks of a cluster work on tiles above each other, and share the weights' loads.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels/common/launch.cuh"
#include "kernels/hopper/problem.cuh"
#include "kernels/hopper/schedule.cuh"
#include "math/activations.h"

namespace fused_ops::hopper {

// A block's shared memory: the stages, each warp's buffers for the epilogue, and the barriers.
template <class Problem>
struct SharedLayout {
  using Tiling = typename Problem::Tiling;
  static constexpr int kAlignment = 8 * kBoxRowBytes;  // The swizzle's period.
  static constexpr int kBarrierBytes = 1024, kLimit = 227 * 1024;
  static constexpr int kEpilogueBytes = Tiling::kMathWarps * Problem::Epilogue::kBytes;
  static constexpr int kOtherBytes = kAlignment + kEpilogueBytes + kBarrierBytes;
  static constexpr int kStages = (kLimit - kOtherBytes) / Tiling::kStageBytes;
  static constexpr int kBytes = kStages * Tiling::kStageBytes + kOtherBytes;

  SharedAddress start;

  __device__ SharedAddress stage(int slot) const { return start + slot * Tiling::kStageBytes; }
  __device__ SharedAddress buffers(int warp) const {
    return stage(kStages) + warp * Problem::Epilogue::kBytes;
  }
  __device__ Barrier filled(int slot) const {
    return Barrier{stage(kStages) + kEpilogueBytes}[slot];
  }
  __device__ Barrier emptied(int slot) const { return filled(kStages)[slot]; }
  __device__ Barrier barrier(int warp) const { return emptied(kStages)[warp]; }
};

// Cluster c takes tiles c, c + clusters and so on. Each of its blocks has its own rows of them.
template <int kCluster>
struct Walk {
  static __device__ uint32_t first() { return blockIdx.x / kCluster; }
  static __device__ uint32_t stride() { return gridDim.x / kCluster; }
  static __device__ int rank() { return blockIdx.x % kCluster; }
};

template <class Problem, class Schedule>
__device__ __forceinline__ void produce(const Problem& problem, const Schedule& schedule,
                                        SharedLayout<Problem> shared) {
  using Tiling = typename Problem::Tiling;
  using Walk = hopper::Walk<Tiling::kCluster>;
  RingPosition<shared.kStages> at;
  for (uint32_t tile = Walk::first(); tile < schedule.count(); tile += Walk::stride()) {
    const Corner corner = schedule.corner(tile, Walk::rank());
    FUSED_OPS_NO_UNROLL
    for (int step = 0; step < schedule.steps; ++step, at.advance()) {
      shared.emptied(at.slot).wait(at.parity ^ 1);
      const SharedAddress stage = shared.stage(at.slot);
      const Barrier filled = shared.filled(at.slot);
      filled.arrive_expecting(Tiling::kStageBytes);
      Box{problem.left, corner.row, step * kStageDepth}.load(stage, filled);
#pragma unroll
      for (int share = 0; share < Tiling::kBoxes; share += Tiling::kCluster) {
        const int box = share + Walk::rank();
        problem.weight_box(box, corner.column, step * kStageDepth)
            .template multicast<Tiling::kCluster>(
                stage + Tiling::kLeftBytes + box * kWeightBoxBytes, filled);
      }
    }
  }
  // A block must not end while another may still arrive at its barriers.
  if constexpr (Tiling::kCluster > 1) {
    for (int i = 0; i < shared.kStages; ++i, at.advance()) {
      shared.emptied(at.slot).wait(at.parity ^ 1);
    }
  }
}

// Starts the multiplies of one stage, for the warpgroup whose rows begin at `first_row` of the
// tile.
template <class Problem, bool kFirstStage>
__device__ __forceinline__ void mma_stage(typename Problem::Tiling::Accumulators& accumulators,
                                          SharedAddress stage, int first_row) {
  using T = typename Problem::T;
  using Tiling = typename Problem::Tiling;
  constexpr bool kDepthIsRows = Problem::kDepthIsRows;
  // Descriptors count in units of 16 bytes.
  constexpr int kAlongRow = kMmaDepth * sizeof(T) / 16, kNextRow = kBoxRowBytes / 16;
  const uint64_t left = matrix_descriptor(stage + first_row * kBoxRowBytes);
  const uint64_t right = matrix_descriptor(stage + Tiling::kLeftBytes);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kStageDepth / kMmaDepth; ++k) {
#pragma unroll
    for (int block = 0; block < Tiling::kRowBlocks; ++block) {
      const uint64_t a = left + block * kMmaRows * kNextRow + k * kAlongRow;
      const uint64_t b = right + k * (kDepthIsRows ? kMmaDepth * kNextRow : kAlongRow);
      if (kFirstStage && k == 0) {
        wgmma_async<T, false, kDepthIsRows>(accumulators[block], a, b);
      } else {
        wgmma_async<T, true, kDepthIsRows>(accumulators[block], a, b);
      }
    }
  }
  wgmma_commit();
}

template <class Problem, class Schedule>
__device__ __forceinline__ void consume(const Problem& problem, const Schedule& schedule,
                                        SharedLayout<Problem> shared, int warp) {
  using Tiling = typename Problem::Tiling;
  using Walk = hopper::Walk<Tiling::kCluster>;
  using Turns = PingPong<Tiling::kConsumerWarps * kWarpSize>;
  const int consumer = warp / Tiling::kConsumerWarps;
  const int first_row =
      warp % Tiling::kConsumerWarps / kWarpgroupWarps * Tiling::kRowBlocks * kMmaRows;
  const auto release = [&](int slot) {
    if constexpr (Tiling::kCluster == 1) {
      if (lane() == 0) shared.emptied(slot).arrive();
    } else {
      if (lane() < Tiling::kCluster) shared.emptied(slot).arrive_in(lane());
    }
  };

  typename Problem::Epilogue epilogue(problem, shared.buffers(warp), shared.barrier(warp));
  RingPosition<shared.kStages> at;
  at.skip(consumer * schedule.steps);
  for (uint32_t tile = Walk::first() + consumer * Walk::stride(); tile < schedule.count();
       tile += Tiling::kConsumers * Walk::stride()) {
    Corner corner = schedule.corner(tile, Walk::rank());
    corner.row += first_row + warp % kWarpgroupWarps * kFragmentRows;
    epilogue.prepare(corner);

    // Turns also keep a consumer from waiting laps ahead, which a barrier's parity could not tell.
    if (Tiling::kConsumers > 1 && tile != Walk::first()) Turns::await(consumer);
    typename Tiling::Accumulators accumulators;
    shared.filled(at.slot).wait(at.parity);
    mma_stage<Problem, true>(accumulators, shared.stage(at.slot), first_row);
    FUSED_OPS_NO_UNROLL
    for (int step = 1; step < schedule.steps; ++step) {
      const int earlier = at.slot;
      at.advance();
      shared.filled(at.slot).wait(at.parity);
      mma_stage<Problem, false>(accumulators, shared.stage(at.slot), first_row);
      wgmma_wait<1>();
      release(earlier);
    }
    if (Tiling::kConsumers > 1 && tile + Walk::stride() < schedule.count()) {
      Turns::pass_to((consumer + 1) % Tiling::kConsumers);
    }
    wgmma_wait<0>();
    release(at.slot);
    at.skip(1 + (Tiling::kConsumers - 1) * schedule.steps);

#pragma unroll
    for (auto& block : accumulators.items) {
#pragma unroll
      for (Fragment& fragment : block.items) fence_accumulator(fragment);
    }
    epilogue.finish(corner, accumulators);
  }
  if (is_elected()) await_stores();
}

template <GemmProblem Problem, TileSchedule Schedule>
__global__ __launch_bounds__(Problem::Tiling::kThreads,
                             1) void gemm_kernel(const __grid_constant__ Problem problem,
                                                 const Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tiling = typename Problem::Tiling;
  using Layout = SharedLayout<Problem>;
  extern __shared__ char memory[];
  const auto unaligned = SharedAddress(__cvta_generic_to_shared(memory));
  const Layout shared{(unaligned + Layout::kAlignment - 1) / Layout::kAlignment *
                      Layout::kAlignment};
  if (threadIdx.x < Layout::kStages) {
    shared.filled(threadIdx.x).initialise(1);
    shared.emptied(threadIdx.x).initialise(Tiling::kConsumerWarps * Tiling::kCluster);
    fence_before_tma();
  }
  if (threadIdx.x == kWarpSize) problem.prefetch_maps();
  if constexpr (Tiling::kCluster > 1) sync_cluster();
  __syncthreads();

  cuda::await_earlier_kernels();
  if (const int own = warp(); own < Tiling::kMathWarps) {
    grow_registers<Tiling::kConsumerRegisters>();
    consume(problem, schedule, shared, own);
  } else {
    shrink_registers<Tiling::kProducerRegisters>();
    if (own == Tiling::kMathWarps && is_elected()) produce(problem, schedule, shared);
  }
#else
  __trap();  // The rule in core/linear_plan.h sends only Hopper here.
#endif
}

template <GemmProblem Problem, TileSchedule Schedule>
void run_gemm(Gpu gpu, const Problem& problem, const Schedule& schedule) {
  constexpr auto kKernel = gemm_kernel<Problem, Schedule>;
  using Tiling = typename Problem::Tiling;
  cuda::Grid grid{Tiling::kCluster, Tiling::kThreads, SharedLayout<Problem>::kBytes,
                  Tiling::kCluster};
  static std::atomic<uint32_t> known_clusters[cuda::kMaxDevices];
  auto& clusters = known_clusters[gpu.device];
  if (clusters == 0) {
    clusters = cuda::resident_clusters(reinterpret_cast<const void*>(kKernel), grid);
  }
  grid.blocks.x *= std::min<uint32_t>(clusters, schedule.most_tiles());
  cuda::launch(gpu, kKernel, grid, problem, schedule);
}

}  // namespace fused_ops::hopper
