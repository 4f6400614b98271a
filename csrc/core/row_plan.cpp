#include "core/row_plan.h"

#include <algorithm>
#include <bit>

#include "core/map_plan.h"

namespace fused_ops {

constexpr int64_t kFewestLanes = 2;  // They read a whole sector of a row at once.

RowGrid plan_rows(const RowShape& shape) {
  const int64_t needed = ceil_div(shape.packs, shape.packs_in_thread);
  const int64_t wanted = std::max(needed, std::min(shape.packs, kFewestLanes));
  const int segments = ceil_div(wanted, shape.most_threads);
  const int lanes = wanted <= kWarpSize ? std::bit_ceil<uint32_t>(wanted)
                                        : ceil_div(wanted, segments * kWarpSize) * kWarpSize;
  const int rows_in_block = std::max(1, shape.usual_threads / lanes);
  return {lanes, rows_in_block, segments, ceil_div(shape.rows, rows_in_block)};
}

RowGrid plan_rows_and_columns(const RowShape& shape, int multiprocessors, int64_t groups) {
  RowGrid grid = plan_rows(shape);
  const int resident = multiprocessors * (shape.most_threads / (grid.lanes * grid.rows_in_block));
  const int64_t wave = std::max<int64_t>(1, resident / (grid.segments * groups));
  const int64_t waves = ceil_div(grid.blocks, wave * kMostRowsInTurn);
  grid.blocks = std::min(grid.blocks, waves * wave);
  return grid;
}

}  // namespace fused_ops
