// What gemm.cuh multiplies: the shape of a tile, and what a problem must provide.
#pragma once

#include <concepts>

#include "core/linear_plan.h"
#include "kernels/hopper/wgmma.cuh"

namespace fused_ops::hopper {

constexpr int kStageDepth = kBoxColumns;  // The terms of the sum that one stage holds.

struct TilingOptions {
  int consumers;   // With several, they take turns.
  int warpgroups;  // In a consumer, above each other.
  int row_blocks;  // Of 64 rows, for a warpgroup.
  int boxes;       // Of 64 columns.
  int cluster;     // Blocks in a cluster.
};

template <TilingOptions kOptions>
struct Tiling {
  static constexpr int kConsumers = kOptions.consumers, kRowBlocks = kOptions.row_blocks;
  static constexpr int kBoxes = kOptions.boxes, kCluster = kOptions.cluster;
  static constexpr int kRows = kOptions.warpgroups * kRowBlocks * kMmaRows;
  static constexpr int kConsumerWarps = kOptions.warpgroups * kWarpgroupWarps;
  static constexpr int kMathWarps = kConsumers * kConsumerWarps;
  static constexpr int kThreads = kMathWarps * kWarpSize + kWarpgroupThreads;
  static constexpr int kLeftBytes = kRows * kBoxRowBytes;
  static constexpr int kStageBytes = kLeftBytes + kBoxes * kWeightBoxBytes;

  // The block starts with equal shares of the 65,536 registers, in steps of 8 for each thread.
  static constexpr int kRegisterPool = 65536 / kThreads / 8 * 8 * kThreads;
  static constexpr int kConsumerRegisters =
      (kRegisterPool - 32 * kWarpgroupThreads) / (kMathWarps * kWarpSize) / 8 * 8;
  static constexpr int kProducerRegisters =
      (kRegisterPool - kConsumerRegisters * kMathWarps * kWarpSize) / kWarpgroupThreads;

  using Accumulators = Array<Array<Fragment, kBoxes>, kRowBlocks>;
};

// Three consumers, so that an epilogue may take twice as long as a tile's multiplies.
using UsualTiling = Tiling<TilingOptions{
    .consumers = 3, .warpgroups = 1, .row_blocks = 2, .boxes = 2, .cluster = 2}>;
// Two consumers, which leaves registers for a long epilogue.
using PairTiling = Tiling<TilingOptions{
    .consumers = 2, .warpgroups = 1, .row_blocks = 2, .boxes = 2, .cluster = 2}>;
// One consumer with the widest tile. In long sums, reading less beats hiding the epilogue.
using DeepTiling = Tiling<TilingOptions{
    .consumers = 1, .warpgroups = 2, .row_blocks = 1, .boxes = 4, .cluster = 2}>;

template <class Problem, class Tiling = typename Problem::Tiling>
constexpr Tile kTileOf{Tiling::kRows * Tiling::kCluster, Problem::kTileWidth, Tiling::kCluster};

// The first element of a part of the output.
struct Corner {
  int row, column;
};

// The same for a product of one expert, which has the sorted rows from `first` to before `end`.
struct ExpertCorner : Corner {
  int expert, first, end;
};

// Each math warp has one, with kBytes of shared memory and a barrier of its own.
template <class Epilogue, class Problem>
concept EpilogueOf =
    requires(Epilogue epilogue, const Problem& problem, SharedAddress buffers, Barrier barrier,
             ExpertCorner corner, typename Problem::Tiling::Accumulators& accumulators) {
      { Epilogue::kBytes } -> std::convertible_to<int>;
      Epilogue(problem, buffers, barrier);
      epilogue.prepare(corner);               // Before a tile's multiplies.
      epilogue.finish(corner, accumulators);  // After them.
    };

template <class Problem>
concept GemmProblem = requires(const Problem& problem, int box, ExpertCorner corner, int depth) {
  requires is_half(kDTypeOf<typename Problem::T>);
  requires EpilogueOf<typename Problem::Epilogue, Problem>;
  // How many columns of the output a tile covers.
  { Problem::kTileWidth } -> std::convertible_to<int>;
  // Whether the sum runs down the weights' rows.
  { Problem::kDepthIsRows } -> std::convertible_to<bool>;
  // Each block loads this for itself: see inputs.cuh. The cluster shares the weights.
  problem.input.open(corner);
  { problem.weight_box(box, corner, depth) } -> std::same_as<Box>;
  problem.prefetch_maps();
};

}  // namespace fused_ops::hopper
