// A persistent matrix product whose result goes to an epilogue instead of to memory.
//
// One thread of each block, the producer, keeps a ring of stages filled by TMA. Teams of consumer
// warpgroups take the block's tiles in turn, so that one team's epilogue overlaps another's
// multiplies. The blocks of a cluster work on tiles above each other, and share the weights' loads.
//
// A Problem gives:
//   T, Tiling        the element type and the tile's shape
//   kTileWidth       how many columns of the output a tile covers
//   kDepthIsRows     whether the sum runs down the weights' rows
//   left             the left matrix's tensor map
//   weight_box(...)  where each box of a tile's weights comes from
//   Epilogue         one for each warp: prepare() runs before a tile's multiplies, finish() after
#pragma once

#include <algorithm>
#include <atomic>

#include "core/linear_plan.h"
#include "core/tile_order.h"
#include "hopper/wgmma.cuh"
#include "kernels/launch.cuh"
#include "math/activations.h"

namespace fused_ops::hopper {

constexpr int kStageDepth = kBoxColumns;  // The terms of the sum that one stage holds.

struct TilingOptions {
  int teams;
  int warpgroups;  // In a team, above each other.
  int row_blocks;  // Of 64 rows, for a warpgroup.
  int boxes;       // Of 64 columns.
  int cluster;     // Blocks in a cluster.
};

template <TilingOptions kOptions>
struct Tiling {
  static constexpr int kTeams = kOptions.teams, kRowBlocks = kOptions.row_blocks;
  static constexpr int kBoxes = kOptions.boxes, kCluster = kOptions.cluster;
  static constexpr int kRows = kOptions.warpgroups * kRowBlocks * kMmaRows;
  static constexpr int kTeamWarps = kOptions.warpgroups * kWarpgroupWarps;
  static constexpr int kConsumerWarps = kTeams * kTeamWarps;
  static constexpr int kThreads = kConsumerWarps * kWarpSize + kWarpgroupThreads;
  static constexpr int kLeftBytes = kRows * kBoxRowBytes;
  static constexpr int kStageBytes = kLeftBytes + kBoxes * kWeightBoxBytes;

  // The block starts with equal shares of the 65,536 registers, in steps of 8 for each thread.
  static constexpr int kRegisterPool = 65536 / kThreads / 8 * 8 * kThreads;
  static constexpr int kProducerRegisters = 32;
  static constexpr int kConsumerRegisters =
      (kRegisterPool - kProducerRegisters * kWarpgroupThreads) / (kConsumerWarps * kWarpSize) / 8 *
      8;

  using Sums = Array<Array<Fragment, kBoxes>, kRowBlocks>;
};

template <class Problem, class Tiling = typename Problem::Tiling>
constexpr Tile kTileOf{Tiling::kRows * Tiling::kCluster, Problem::kTileWidth, Tiling::kCluster};

// A block's shared memory: the stages, each warp's buffers for the epilogue, and the barriers.
template <class Problem>
struct SharedLayout {
  using Tiling = typename Problem::Tiling;
  static constexpr int kAlignment = 8 * kBoxRowBytes;  // The swizzle's period.
  static constexpr int kBarrierBytes = 1024, kLimit = 227 * 1024;
  static constexpr int kEpilogueBytes = Tiling::kConsumerWarps * Problem::Epilogue::kBytes;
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

struct Corner {
  int row, column;
};

// Cluster c takes tiles c, c + clusters and so on. Each of its blocks has its own rows of them.
template <class Problem>
struct Schedule {
  using Tiling = typename Problem::Tiling;
  TileOrder order;
  int steps;  // Stages for each tile.

  __device__ uint32_t first() const { return blockIdx.x / Tiling::kCluster; }
  __device__ uint32_t stride() const { return gridDim.x / Tiling::kCluster; }
  __device__ int rank() const { return blockIdx.x % Tiling::kCluster; }

  __device__ Corner corner(uint32_t tile) const {
    const TileIndex index = order.locate(tile);
    return {int(index.row * Tiling::kCluster + rank()) * Tiling::kRows,
            int(index.column) * Problem::kTileWidth};
  }
};

template <class Problem>
__device__ __forceinline__ void produce(const Problem& problem, const Schedule<Problem>& schedule,
                                        SharedLayout<Problem> shared) {
  using Tiling = typename Problem::Tiling;
  RingPosition<shared.kStages> at;
  for (uint32_t tile = schedule.first(); tile < schedule.order.count; tile += schedule.stride()) {
    const Corner corner = schedule.corner(tile);
    FUSED_OPS_NO_UNROLL
    for (int step = 0; step < schedule.steps; ++step, at.advance()) {
      shared.emptied(at.slot).wait(at.parity ^ 1);
      const SharedAddress stage = shared.stage(at.slot);
      const Barrier filled = shared.filled(at.slot);
      filled.arrive_expecting(Tiling::kStageBytes);
      Box{problem.left, corner.row, step * kStageDepth}.load(stage, filled);
#pragma unroll
      for (int share = 0; share < Tiling::kBoxes; share += Tiling::kCluster) {
        const int box = share + schedule.rank();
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
__device__ __forceinline__ void multiply_stage(typename Problem::Tiling::Sums& sums,
                                               SharedAddress stage, int first_row) {
  using T = typename Problem::T;
  using Tiling = typename Problem::Tiling;
  constexpr bool kDepthIsRows = Problem::kDepthIsRows;
  // Descriptions count in units of 16 bytes.
  constexpr int kAlongRow = kMmaDepth * sizeof(T) / 16, kNextRow = kBoxRowBytes / 16;
  const uint64_t left = describe_operand(stage + first_row * kBoxRowBytes);
  const uint64_t right = describe_operand(stage + Tiling::kLeftBytes);
  open_multiplies();
#pragma unroll
  for (int k = 0; k < kStageDepth / kMmaDepth; ++k) {
#pragma unroll
    for (int block = 0; block < Tiling::kRowBlocks; ++block) {
      const uint64_t a = left + block * kMmaRows * kNextRow + k * kAlongRow;
      const uint64_t b = right + k * (kDepthIsRows ? kMmaDepth * kNextRow : kAlongRow);
      if (kFirstStage && k == 0) {
        start_multiply<T, false, kDepthIsRows>(sums[block], a, b);
      } else {
        start_multiply<T, true, kDepthIsRows>(sums[block], a, b);
      }
    }
  }
  close_multiplies();
}

template <class Problem>
__device__ __forceinline__ void consume(const Problem& problem, const Schedule<Problem>& schedule,
                                        SharedLayout<Problem> shared, int warp) {
  using Tiling = typename Problem::Tiling;
  using TeamTurns = Turns<Tiling::kTeamWarps * kWarpSize>;
  const int team = warp / Tiling::kTeamWarps;
  const int first_row = warp % Tiling::kTeamWarps / kWarpgroupWarps * Tiling::kRowBlocks * kMmaRows;
  const auto release = [&](int slot) {
    if constexpr (Tiling::kCluster == 1) {
      if (lane() == 0) shared.emptied(slot).arrive();
    } else {
      if (lane() < Tiling::kCluster) shared.emptied(slot).arrive_in(lane());
    }
  };

  typename Problem::Epilogue epilogue(problem, shared.buffers(warp), shared.barrier(warp));
  RingPosition<shared.kStages> at;
  at.skip(team * schedule.steps);
  for (uint32_t tile = schedule.first() + team * schedule.stride(); tile < schedule.order.count;
       tile += Tiling::kTeams * schedule.stride()) {
    Corner corner = schedule.corner(tile);
    corner.row += first_row + warp % kWarpgroupWarps * kFragmentRows;
    epilogue.prepare(corner);

    // Turns also keep a team from waiting laps ahead, which a barrier's parity could not tell.
    if (Tiling::kTeams > 1 && tile != schedule.first()) TeamTurns::await(team);
    typename Tiling::Sums sums;
    shared.filled(at.slot).wait(at.parity);
    multiply_stage<Problem, true>(sums, shared.stage(at.slot), first_row);
    FUSED_OPS_NO_UNROLL
    for (int step = 1; step < schedule.steps; ++step) {
      const int earlier = at.slot;
      at.advance();
      shared.filled(at.slot).wait(at.parity);
      multiply_stage<Problem, false>(sums, shared.stage(at.slot), first_row);
      await_multiplies<1>();
      release(earlier);
    }
    if (Tiling::kTeams > 1 && tile + schedule.stride() < schedule.order.count) {
      TeamTurns::pass_to((team + 1) % Tiling::kTeams);
    }
    await_multiplies<0>();
    release(at.slot);
    at.skip(1 + (Tiling::kTeams - 1) * schedule.steps);

#pragma unroll
    for (auto& block : sums.items) {
#pragma unroll
      for (Fragment& fragment : block.items) mark_ready(fragment);
    }
    epilogue.finish(corner, sums);
  }
  if (is_elected()) await_stores();
}

template <class Problem>
__global__ __launch_bounds__(Problem::Tiling::kThreads,
                             1) void gemm_kernel(const __grid_constant__ Problem problem,
                                                 const Schedule<Problem> schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tiling = typename Problem::Tiling;
  using Layout = SharedLayout<Problem>;
  extern __shared__ char memory[];
  const auto unaligned = SharedAddress(__cvta_generic_to_shared(memory));
  const Layout shared{(unaligned + Layout::kAlignment - 1) / Layout::kAlignment *
                      Layout::kAlignment};
  if (threadIdx.x < Layout::kStages) {
    shared.filled(threadIdx.x).initialise(1);
    shared.emptied(threadIdx.x).initialise(Tiling::kTeamWarps * Tiling::kCluster);
    fence_before_tma();
  }
  if (threadIdx.x == kWarpSize) problem.prefetch_maps();
  if constexpr (Tiling::kCluster > 1) sync_cluster();
  __syncthreads();

  cuda::await_earlier_kernels();
  if (const int own = warp(); own < Tiling::kConsumerWarps) {
    grow_registers<Tiling::kConsumerRegisters>();
    consume(problem, schedule, shared, own);
  } else {
    shrink_registers<Tiling::kProducerRegisters>();
    if (own == Tiling::kConsumerWarps && is_elected()) produce(problem, schedule, shared);
  }
#else
  __trap();  // The rule in core/linear_plan.h sends only Hopper here.
#endif
}

// Runs a problem whose output has `rows` by `width` elements, each a sum of `depth` terms.
template <class Problem>
void run_gemm(Gpu gpu, const Problem& problem, int64_t rows, int64_t width, int64_t depth) {
  using Tiling = typename Problem::Tiling;
  cuda::Grid grid{Tiling::kCluster, Tiling::kThreads, SharedLayout<Problem>::kBytes,
                  Tiling::kCluster};
  static std::atomic<uint32_t> known_clusters[cuda::kMaxDevices];
  auto& clusters = known_clusters[gpu.device];
  if (clusters == 0) {
    clusters = cuda::resident_clusters(reinterpret_cast<const void*>(gemm_kernel<Problem>), grid);
  }
  const int64_t weight_bytes = width * depth * sizeof(typename Problem::T) * Tiling::kBoxes *
                               kBoxColumns / Problem::kTileWidth;
  const TileOrder order(kTileOf<Problem>, rows, width, weight_bytes);
  grid.blocks.x *= std::min<uint32_t>(clusters, order.count);
  cuda::launch(gpu, gemm_kernel<Problem>, grid, problem,
               Schedule<Problem>{order, int(ceil_div(depth, kStageDepth))});
}

// Calls visit<T, Activation>() for a 16-bit dtype and a position in math::Activations.
template <class Visitor>
void visit_half_and_activation(DType dtype, int activation, Visitor&& visit) {
  visit_type(Types<Half, BFloat16>{}, static_cast<int>(dtype), [&]<class T>() {
    visit_type(math::Activations{}, activation,
               [&]<class Activation>() { visit.template operator()<T, Activation>(); });
  });
}

}  // namespace fused_ops::hopper
