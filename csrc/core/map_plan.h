// How a loop is cut into GPU launches. It is plain C++, so that it can be tested without a GPU.
#pragma once

#include <functional>
#include <optional>

#include "core/loop.h"

namespace fused_ops {

constexpr int kWarpSize = 32;

// Whether every operand but the uniform ones can be accessed in aligned packs of `width` elements
// along the first axis. That axis may still end in a part of a pack.
bool aligns_to(const Loop& loop, int width);

// Whether the loop consists of whole, aligned packs.
bool packs_into(const Loop& loop, int width);

// Visits pieces that together cover the loop once, and that each suit a 32-bit Indexer.
// A long ragged row is cut into whole packs of `width` and a remainder.
void for_each_piece(const Loop& loop, int width, const std::function<void(const Loop&)>& visit);

// Cuts a loop into `count` segments of one shape. A thread then works out one position and uses it
// in every segment. Where the loop does not divide evenly, the last segments overlap, and a few
// results are written twice with the same bits.
class Segments {
 public:
  // The loop must pack into `width`.
  Segments(const Loop& loop, int width, int count);

  Offsets start(int segment) const;

  Axes axes;  // Of each segment.

 private:
  Axis cut_;
  int64_t length_;
};

// Where operands `first` and `first + 1` alternate in memory, the loop with one operand of pairs
// in their place.
std::optional<Loop> pair_up(const Loop& loop, int first);

}  // namespace fused_ops
