// Which tiles gemm.cuh computes, and in what order.
#pragma once

#include "core/tile_order.h"
#include "kernels/hopper/problem.cuh"

namespace fused_ops::hopper {

template <class Schedule>
concept TileSchedule = requires(const Schedule& schedule, uint32_t tile, int rank) {
  // The host sizes the grid by the first. The second may depend on data.
  { schedule.most_tiles() } -> std::same_as<uint32_t>;
  { schedule.count() } -> std::same_as<uint32_t>;
  // Stages for each tile.
  { schedule.steps } -> std::convertible_to<int>;
  // Where the part of a tile begins that block `rank` of its cluster computes.
  { schedule.corner(tile, rank) } -> std::same_as<Corner>;
};

// One output of `rows` by `width` elements, each a sum of `depth` terms.
template <GemmProblem Problem>
struct DenseSchedule {
  using Tiling = typename Problem::Tiling;
  TileOrder order;
  int steps;

  DenseSchedule(int64_t rows, int64_t width, int64_t depth,
                int band_height = TileOrder::kBandHeight)
      : order(kTileOf<Problem>, rows, width,
              /*weight_bytes=*/width * depth * sizeof(typename Problem::T) * Tiling::kBoxes *
                  kBoxColumns / Problem::kTileWidth,
              band_height),
        steps(ceil_div(depth, kStageDepth)) {}

  uint32_t most_tiles() const { return order.count; }
  __device__ uint32_t count() const { return order.count; }

  __device__ Corner corner(uint32_t tile, int rank) const {
    const TileIndex index = order.locate(tile);
    return {int(index.row * Tiling::kCluster + rank) * Tiling::kRows,
            int(index.column) * Problem::kTileWidth};
  }
};

}  // namespace fused_ops::hopper
