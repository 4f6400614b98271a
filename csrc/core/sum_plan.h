// How a sum is shared among GPU threads. It is plain C++, so that it can be tested without a GPU.
//
// In the Loop of a sum, the last operand is the result, and has stride 0 along the summed axes.
#pragma once

#include "core/loop.h"

namespace fused_ops {

constexpr int kSumThreads = 256;
constexpr int kSumBlocksPerMultiprocessor = 4;

struct SumAxes {
  Axes kept, summed;  // At least one of each.
  bool inner;         // Whether the summed axes come first in memory.

  SumAxes(const Loop& loop, int result);
};

// An item is one sum (inner) or a pack of neighbouring sums (outer). A step is one load towards it.
struct SumShape {
  int64_t items, steps;
  bool inner;
  int pack_bytes;
  int batch;  // The steps that a thread loads at once.
};

// Block (tile, split) adds one range of steps for `items_per_block` items, with `lanes` threads for
// each. With several splits, it leaves partial sums for another launch.
struct SumGrid {
  int lanes, items_per_block;
  int64_t tiles, splits, steps_per_split;
};

// Also bounds how many terms a thread adds in a row, and so the rounding error.
SumGrid plan_sum(const SumShape& shape, int multiprocessors);

// Whether one thread should add all the steps of `shape.batch` items.
bool is_short_sum(const SumShape& shape, int multiprocessors);

// Whether the time is all latency, which is least with a thread for each sum and no barrier.
constexpr int kTinySumBatch = 4;
constexpr bool is_tiny_sum(int64_t sums, int64_t terms) {
  return terms <= 2 * kTinySumBatch && sums <= 1 << 16;
}

}  // namespace fused_ops
