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

  template <int N>
  FUSED_OPS_INLINE Array<Position, N> locate(Array<Index, N> indices) const {
    Array<Position, N> positions{};
    add_level(levels_[0], indices, positions);
    // Most loops have two axes, so the second is not worth a branch.
    descend(levels_[1], indices, positions);
    FUSED_OPS_NO_UNROLL
    for (int d = 2; d < rank_; ++d) descend(levels_[d], indices, positions);
    return positions;
  }

 private:
  struct Level {
    Divider<Index> inner_size;
    Position steps;
  };

  template <int N>
  static FUSED_OPS_INLINE void add_level(const Level& level, const Array<Index, N>& quotients,
                                         Array<Position, N>& positions) {
    for (int i = 0; i < N; ++i) {
      for (int k = 0; k < kOperands; ++k) positions[i][k] += quotients[i] * level.steps[k];
    }
  }

  template <int N>
  static FUSED_OPS_INLINE void descend(const Level& level, Array<Index, N>& quotients,
                                       Array<Position, N>& positions) {
    for (int i = 0; i < N; ++i) quotients[i] = level.inner_size.divide(quotients[i]);
    add_level(level, quotients, positions);
  }

  int rank_;
  Level levels_[kMaxIndexedAxes];
};

}  // namespace fused_ops
