// The order in which a persistent kernel visits the tiles of a matrix product. It is plain C++, so
// that it can be tested without a GPU.
#pragma once

#include "core/linear_plan.h"

namespace fused_ops {

struct TileIndex {
  uint32_t row, column;
};

// Tiles go down each column of a band of rows, then on to the next band. The band's part of the
// left matrix stays in the L2 cache, while the weights pass through once for each band.
struct TileOrder {
  // Weights up to this size stay in the cache themselves. Tiles then go along the rows, which suits
  // the memory best.
  static constexpr int64_t kCachedWeightBytes = 24 << 20;
  static constexpr int kBandHeight = 1024;

  uint32_t rows, columns, band_rows, count;  // In tiles.

  TileOrder(Tile tile, int64_t height, int64_t width, int64_t weight_bytes,
            int band_height = kBandHeight)
      : rows(ceil_div(height, tile.rows)),
        columns(ceil_div(width, tile.columns)),
        band_rows(weight_bytes <= kCachedWeightBytes ? 1 : band_height / tile.rows),
        count(rows * columns) {}

  FUSED_OPS_INLINE TileIndex locate(uint32_t tile) const {
    const uint32_t first_row = tile / (band_rows * columns) * band_rows;
    const uint32_t within = tile - first_row * columns;
    const uint32_t height = rows - first_row < band_rows ? rows - first_row : band_rows;
    return {first_row + within % height, within / height};
  }
};

}  // namespace fused_ops
