// Walks a Loop in blocks that fit the L1 cache, and moves each operand's part of a block to or from
// a plain array. The maths then sees neither strides nor storage types.
#pragma once

#include "core/loop.h"

namespace fused_ops::cpu {

constexpr int kBlock = 1024;

// Arrays are readable in whole groups of this many elements, so no loop needs a scalar remainder,
// whose rounding could differ.
constexpr int kLanes = 16;

constexpr int padded(int count) { return round_up(count, kLanes); }

class Blocks {
 public:
  // Neighbours along the first axis. A block of short rows has many.
  struct Run {
    Offsets start;
    int size;
  };

  // Covers the loop's elements number `begin` to `end`.
  Blocks(const Loop& loop, int64_t begin, int64_t end);

  // Moves to the next block, or to the first. False at the end.
  bool next();

  int size() const { return size_; }
  std::span<const Run> runs() const { return {runs_, size_t(run_count_)}; }

  // The block's values of an input: in the tensor itself where possible, else in `scratch`.
  template <class R>
  const R* read(int operand, R* scratch) const;

  // Where to put the block's values of an output, before calling write().
  template <class R>
  R* destination(int operand, R* scratch) const;

  template <class R>
  void write(int operand, const R* values) const;

  // Adds the values to a float32 or float64 operand, which may repeat along any axis.
  template <class R>
  void add(int operand, const R* values) const;

 private:
  template <class R>
  R* in_place(int operand) const;

  void advance(int64_t steps);

  const Loop& loop_;
  Shape index_;
  Offsets position_{};
  int64_t remaining_;
  int size_ = 0;
  int run_count_ = 0;
  Run runs_[kBlock];
};

}  // namespace fused_ops::cpu
