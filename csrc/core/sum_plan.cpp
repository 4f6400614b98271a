#include "core/sum_plan.h"

#include <algorithm>
#include <bit>

#include "core/map_plan.h"

namespace fused_ops {
namespace {

constexpr int kUsualBatches = 8, kMostBatches = 16;  // For one thread.
// With fewer, the partial sums would be nearly as large as the input.
constexpr int kFewestStepsInSplit = 8;
constexpr int kSectorBytes = 32, kLineBytes = 128;

int power_of_two_lanes(int64_t wanted) {
  return std::bit_ceil<uint32_t>(std::min<int64_t>(wanted, kSumThreads));
}

int packs_in(int bytes, const SumShape& shape) {
  return std::clamp(bytes / shape.pack_bytes, 1, kWarpSize);
}

SumGrid inner_block(const SumShape& shape, int64_t wanted_lanes) {
  // A sum's threads read whole sectors together, unless that leaves each too little to do.
  const int64_t coalescing =
      std::min<int64_t>(ceil_div(shape.steps, 2 * shape.batch), packs_in(kSectorBytes, shape));
  const int lanes = power_of_two_lanes(std::max(wanted_lanes, coalescing));
  return {lanes, kSumThreads / lanes, ceil_div(shape.items, kSumThreads / lanes), 1, shape.steps};
}

// A block reads at least `row_bytes` of each row.
SumGrid outer_block(const SumShape& shape, int64_t wanted_lanes, int row_bytes) {
  int width = std::max(packs_in(row_bytes, shape), kSumThreads / power_of_two_lanes(wanted_lanes));
  const int64_t tiles = ceil_div(shape.items, width);
  // Otherwise the last tile could be nearly idle.
  if (tiles <= 4) width = ceil_div(shape.items, tiles);
  return {int(std::min<int64_t>(kSumThreads / width, shape.steps)), width, tiles, 1, shape.steps};
}

// Compares the busiest multiprocessor's work, in steps, with an even share and a second launch.
bool needs_splits(const SumGrid& grid, const SumShape& shape, int multiprocessors) {
  const int64_t steps = ceil_div(shape.steps, grid.lanes);
  if (shape.steps < 2 * kFewestStepsInSplit) return false;
  if (steps > kMostBatches * shape.batch) return true;
  const double busiest = std::max<double>(1.5, ceil_div(grid.tiles, multiprocessors));
  return steps * (busiest - double(grid.tiles) / multiprocessors) > 3 * shape.batch;
}

}  // namespace

SumAxes::SumAxes(const Loop& loop, int result) : inner(loop.axes[0].strides[result] == 0) {
  for (const Axis& axis : loop.axes) (axis.strides[result] == 0 ? summed : kept).push_back(axis);
  if (kept.empty()) kept.push_back({1, {}});
  if (summed.empty()) summed.push_back({1, {}});
}

FirstStage::FirstStage(Loop& loop, int result) : rest{{Buffer{}, loop.operands[result]}, {}} {
  const Axis* longest = std::ranges::max_element(
      loop.axes, {}, [=](const Axis& axis) { return axis.strides[result] == 0 ? axis.size : 0; });
  for (Axis& axis : loop.axes) {
    if (&axis == longest) continue;
    rest.axes.push_back({axis.size, {sums, axis.strides[result]}});
    axis.strides[result] = sums;
    sums *= axis.size;
  }
  simplify(rest.axes);
}

bool is_short_sum(const SumShape& shape, int multiprocessors) {
  // In an inner sum, neighbouring threads read a row apart. The L1 cache makes up for short rows.
  const int longest = shape.inner ? std::min(16, kLineBytes / 2 / shape.pack_bytes) : 32;
  // A thread waits for each step in turn, so more steps need more threads to hide that.
  const int64_t threads = shape.items / shape.batch;
  return shape.steps <= longest && threads >= shape.steps * multiprocessors * kWarpSize;
}

SumGrid plan_sum(const SumShape& shape, int multiprocessors) {
  const int64_t resident_blocks = multiprocessors * kSumBlocksPerMultiprocessor;
  const int64_t longest = kUsualBatches * shape.batch;
  const int64_t steps_per_thread =
      std::min(ceil_div(shape.items * shape.steps, resident_blocks * kSumThreads), longest);
  const int64_t wanted_lanes = ceil_div(shape.steps, steps_per_thread);

  SumGrid grid = shape.inner ? inner_block(shape, wanted_lanes)
                             : outer_block(shape, wanted_lanes, 2 * kLineBytes);
  bool split = needs_splits(grid, shape, multiprocessors);

  // Narrower tiles make more blocks. Less than a cache line only pays on small inputs.
  const int narrowest = steps_per_thread <= shape.batch ? kSectorBytes : kLineBytes;
  for (int row_bytes = kLineBytes; !shape.inner && row_bytes >= narrowest; row_bytes /= 2) {
    if (!split && grid.tiles >= multiprocessors) break;
    const SumGrid narrow = outer_block(shape, wanted_lanes, row_bytes);
    if (needs_splits(narrow, shape, multiprocessors)) continue;
    grid = narrow;
    split = false;
  }
  if (!split) return grid;

  const int64_t steps = ceil_div(shape.steps, grid.lanes);
  const int64_t filling = std::min(resident_blocks / grid.tiles, shape.steps / kFewestStepsInSplit);
  // A lone sum's multiprocessors end closer together with three rounds of short blocks.
  const int64_t short_blocks = shape.inner && shape.items == 1
                                   ? std::min(3 * resident_blocks, steps / (2 * shape.batch))
                                   : 0;
  const int64_t splits = std::max({int64_t{2}, filling, short_blocks, ceil_div(steps, longest)});
  grid.steps_per_split = grid.lanes * ceil_div(steps, splits);
  grid.splits = ceil_div(shape.steps, grid.steps_per_split);
  grid.splits = round_up(grid.splits, grid.layers());
  return grid;
}

}  // namespace fused_ops
