// Turns a flat index into one offset for each operand, without a division instruction.
#pragma once

#include <bit>

#include "core/loop.h"

namespace fused_ops {

constexpr size_t kMaxIndexedAxes = 8;

// Division by a constant as a multiplication (Granlund and Montgomery). The dividend's top bit
// must be clear.
template <class Index>
class Divider {
  static constexpr int kBits = 8 * sizeof(Index);
  using Wide = std::conditional_t<kBits == 32, uint64_t, unsigned __int128>;

 public:
  Divider() = default;
  explicit Divider(Index divisor) : shift_(std::bit_width(Index(divisor - 1))) {
    multiplier_ = Index((((Wide{1} << shift_) - divisor) << kBits) / divisor + 1);
  }

  FUSED_OPS_INLINE Index divide(Index n) const {
    return (Index(Wide{n} * multiplier_ >> kBits) + n) >> shift_;
  }

 private:
  Index multiplier_;
  int shift_;
};

// With q[0] the index and q[d + 1] = q[d] / size[d], an offset is the sum of q[d] * step[d], where
// step[d] = stride[d] - size[d - 1] * stride[d - 1]. That needs no remainders, and unsigned
// wrap-around makes negative steps come out right.
template <class Index, int kOperands>
class Indexer {
 public:
  using Position = Array<Index, kOperands>;

  Indexer() = default;

  // An index counts groups of `width` elements along the first axis.
  Indexer(const Axes& axes, int width) : rank_(axes.size()) {
    Axis inner{1, {}};
    for (int d = 0; d < (rank_ < 2 ? 2 : rank_); ++d) {
      Axis axis = d < rank_ ? axes[d] : Axis{1, {}};
      if (d == 0) axis.size /= width;
      levels_[d].inner_size = Divider<Index>(inner.size);
      for (int k = 0; k < kOperands; ++k) {
        if (d == 0) axis.strides[k] *= width;
        levels_[d].steps[k] = Index(axis.strides[k] - inner.size * inner.strides[k]);
      }
      inner = axis;
    }
  }

  FUSED_OPS_INLINE Position locate(Index index) const {
    Position position{};
    add_level(levels_[0], index, position);
    // Most loops have two axes, and a 32-bit division is not worth a branch.
    constexpr int kAlways = sizeof(Index) == 4 ? 2 : 1;
    if constexpr (kAlways == 2) descend(levels_[1], index, position);
    FUSED_OPS_NO_UNROLL
    for (int d = kAlways; d < rank_; ++d) descend(levels_[d], index, position);
    return position;
  }

 private:
  struct Level {
    Divider<Index> inner_size;
    Position steps;
  };

  static FUSED_OPS_INLINE void add_level(const Level& level, Index quotient, Position& position) {
    for (int k = 0; k < kOperands; ++k) position[k] += quotient * level.steps[k];
  }

  static FUSED_OPS_INLINE void descend(const Level& level, Index& quotient, Position& position) {
    quotient = level.inner_size.divide(quotient);
    add_level(level, quotient, position);
  }

  int rank_;
  Level levels_[kMaxIndexedAxes];
};

}  // namespace fused_ops
