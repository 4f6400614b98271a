// A persistent matrix product whose result goes to an epilogue instead of to memory.
//
// Each block's producer keeps a ring of stages filled, mostly by TMA. The consumers take
// the block's tiles in turn (ping-pong), so that one's epilogue overlaps another's multiplies. The
// blocks of a cluster work on tiles above each other, and share the weights' loads.
#pragma once

#include <algorithm>
#include <map>

#include "kernels/common/launch.cuh"
#include "kernels/hopper/inputs.cuh"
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

template <class Problem>
using InputOf = decltype(Problem::input);

// Runs in one thread, or in a warpgroup if that gathers the input. One thread leads.
template <class Problem, class Schedule>
__device__ __forceinline__ void produce(const Problem& problem, const Schedule& schedule,
                                        SharedLayout<Problem> shared, bool leads) {
  using Tiling = typename Problem::Tiling;
  using Walk = hopper::Walk<Tiling::kCluster>;
  using Input = InputOf<Problem>;
  constexpr int kBoxes = Input::kIsRight ? Tiling::kRows / kBoxColumns : Tiling::kBoxes;
  constexpr int kInputAt = Input::kIsRight ? Tiling::kLeftBytes : 0;
  constexpr int kWeightsAt = Tiling::kLeftBytes - kInputAt;
  RingPosition<shared.kStages> at;
  for (uint32_t tile = Walk::first(); tile < schedule.count(); tile += Walk::stride()) {
    const auto corner = schedule.corner(tile, Walk::rank());
    const int steps = schedule.steps(tile);
    auto load_input = problem.input.open(corner);
    FUSED_OPS_NO_UNROLL
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.emptied(at.slot).wait(at.parity ^ 1);
      const SharedAddress stage = shared.stage(at.slot);
      const Barrier filled = shared.filled(at.slot);
      if (leads) {
        filled.arrive_expecting(Input::kIsGathered ? kBoxes * kWeightBoxBytes
                                                   : Tiling::kStageBytes);
      }
      if constexpr (!Input::kIsGathered) load_input(step * kStageDepth, stage + kInputAt, filled);
#pragma unroll
      for (int share = 0; leads && share < kBoxes; share += Tiling::kCluster) {
        const int box = share + Walk::rank();
        problem.weight_box(box, corner, step * kStageDepth)
            .template multicast<Tiling::kCluster>(stage + kWeightsAt + box * kWeightBoxBytes,
                                                  filled);
      }
      if constexpr (Input::kIsGathered) load_input(step * kStageDepth, stage + kInputAt, filled);
    }
  }
  // A block must not end while another may still arrive at its barriers.
  if constexpr (Tiling::kCluster > 1) {
    for (int i = 0; i < shared.kStages; ++i, at.advance()) {
      shared.emptied(at.slot).wait(at.parity ^ 1);
    }
  }
}

// Starts the multiplies of one stage, for the first kRowBlocks of the warpgroup whose rows begin at
// `first_row` of the tile.
template <class Problem, int kRowBlocks, bool kFirstStage>
__device__ __forceinline__ void mma_stage(typename Problem::Tiling::Accumulators& accumulators,
                                          SharedAddress stage, int first_row) {
  using T = typename Problem::T;
  using Tiling = typename Problem::Tiling;
  constexpr bool kLeftDown = InputOf<Problem>::kDepthIsRows, kRightDown = Problem::kDepthIsRows;
  // Descriptors count in units of 16 bytes.
  constexpr int kAlongRow = kMmaDepth * sizeof(T) / 16, kNextRow = kBoxRowBytes / 16;
  constexpr int kDownRows = kMmaDepth * kNextRow;
  const uint64_t left = matrix_descriptor(stage + first_row * kBoxRowBytes);
  const uint64_t right = matrix_descriptor(stage + Tiling::kLeftBytes);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kStageDepth / kMmaDepth; ++k) {
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const uint64_t a =
          left + block * kMmaRows * kNextRow + k * (kLeftDown ? kDownRows : kAlongRow);
      const uint64_t b = right + k * (kRightDown ? kDownRows : kAlongRow);
      if (kFirstStage && k == 0) {
        wgmma_async<T, false, kLeftDown, kRightDown>(accumulators[block], a, b);
      } else {
        wgmma_async<T, true, kLeftDown, kRightDown>(accumulators[block], a, b);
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
  // Of the block's tiles from this one on.
  const auto steps_of = [&](uint32_t tile, int tiles) {
    int steps = 0;
#pragma unroll
    for (int i = 0; i < Tiling::kConsumers - 1; ++i) {
      if (i < tiles) steps += schedule.steps(tile + i * Walk::stride());
    }
    return steps;
  };

  typename Problem::Epilogue epilogue(problem, shared.buffers(warp), shared.barrier(warp));
  RingPosition<shared.kStages> at;
  at.skip(steps_of(Walk::first(), consumer));
  // The tensor cores read shared memory through the async proxy, as TMA writes it, so the barrier
  // alone orders those two. Gathered rows come by cp.async, which despite its name writes through
  // the generic proxy, and the PTX manual ("Async proxy") asks for a fence between two proxies. The
  // copying threads never wait for their copies, so that fence must stand here, after the barrier.
  const auto await_stage = [&] {
    shared.filled(at.slot).wait(at.parity);
    if constexpr (InputOf<Problem>::kIsGathered) fence_before_async_proxy();
  };
  for (uint32_t tile = Walk::first() + consumer * Walk::stride(); tile < schedule.count();
       tile += Tiling::kConsumers * Walk::stride()) {
    const auto tile_corner = schedule.corner(tile, Walk::rank());
    const int steps = schedule.steps(tile);
    const bool passes_turn = Tiling::kConsumers > 1 && tile + Walk::stride() < schedule.count();
    auto corner = tile_corner;
    corner.row += first_row + warp % kWarpgroupWarps * kFragmentRows;
    epilogue.prepare(corner);

    // Turns also keep a consumer from waiting laps ahead, which a barrier's parity could not tell.
    if (Tiling::kConsumers > 1 && tile != Walk::first()) Turns::await(consumer);
    typename Tiling::Accumulators accumulators;
    const auto multiply = [&]<int kRowBlocks>() {
      await_stage();
      mma_stage<Problem, kRowBlocks, true>(accumulators, shared.stage(at.slot), first_row);
      FUSED_OPS_NO_UNROLL
      for (int step = 1; step < steps; ++step) {
        const int earlier = at.slot;
        at.advance();
        await_stage();
        mma_stage<Problem, kRowBlocks, false>(accumulators, shared.stage(at.slot), first_row);
        wgmma_wait<1>();
        release(earlier);
      }
      if (passes_turn) Turns::pass_to((consumer + 1) % Tiling::kConsumers);
      wgmma_wait<0>();
    };
    if constexpr (Schedule::kIsRagged) {
      constexpr int kHalf = Tiling::kRowBlocks / 2;
      if (tile_corner.row + first_row + kHalf * kMmaRows >= tile_corner.end) {
        multiply.template operator()<kHalf>();
      } else {
        multiply.template operator()<Tiling::kRowBlocks>();
      }
    } else {
      multiply.template operator()<Tiling::kRowBlocks>();
    }
    release(at.slot);
    at.skip(1 + steps_of(tile + Walk::stride(), Tiling::kConsumers - 1));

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
  constexpr bool kGathers = InputOf<Problem>::kIsGathered;
  extern __shared__ char memory[];
  const auto unaligned = SharedAddress(__cvta_generic_to_shared(memory));
  const Layout shared{(unaligned + Layout::kAlignment - 1) / Layout::kAlignment *
                      Layout::kAlignment};
  if (threadIdx.x < Layout::kStages) {
    shared.filled(threadIdx.x).initialise(1 + (kGathers ? kWarpgroupThreads : 0));
    shared.emptied(threadIdx.x).initialise(Tiling::kConsumerWarps * Tiling::kCluster);
    fence_before_async_proxy();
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
    const bool leads = own == Tiling::kMathWarps && is_elected();
    if (kGathers || leads) produce(problem, schedule, shared, !kGathers || leads);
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
  thread_local std::map<uint64_t, uint32_t> clusters_by_context;
  uint32_t& clusters = clusters_by_context[cuda::current_context()];
  if (clusters == 0) {
    clusters = cuda::resident_clusters(reinterpret_cast<const void*>(kKernel), grid);
  }
  grid.blocks.x *= std::min<uint32_t>(clusters, schedule.most_tiles());
  cuda::launch(gpu, kKernel, grid, problem, schedule);
}

}  // namespace fused_ops::hopper
