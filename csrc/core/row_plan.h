// The grid of the row kernel. It is plain C++, so that it can be tested without a GPU.
#pragma once

#include "core/types.h"

namespace fused_ops {

// A segment's blocks all read each other's partial results, so their number must stay modest.
constexpr int64_t kWidestRow = 1 << 24;

// A thread's sum down a column has at most this many terms, which bounds its error.
constexpr int kMostRowsInTurn = 128;

struct RowShape {
  int64_t rows, packs;  // `packs` make a row.
  int packs_in_thread;
  int usual_threads, most_threads;  // In a block.
};

struct RowGrid {
  int lanes;  // They share a row: a power of two within a warp, or whole warps.
  int rows_in_block;
  int segments;    // Above 1, that many blocks share a row.
  int64_t blocks;  // For each segment. They take rows in turns, until none is left.
};

// With a block for every few rows.
RowGrid plan_rows(const RowShape& shape);

// With as few blocks as fill the GPU, since each leaves a row of partial sums down the columns.
// With several groups that have sums of their own, the shape and the grid are those of one.
RowGrid plan_rows_and_columns(const RowShape& shape, int multiprocessors, int64_t groups = 1);

}  // namespace fused_ops
