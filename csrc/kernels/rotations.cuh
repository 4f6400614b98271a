// Turns two packs of features that one thread holds.
#pragma once

#include "kernels/common/floats.cuh"
#include "math/rotations.h"

namespace fused_ops::cuda {

template <class R, int kWidth>
using TwoPacks = Array<Array<R, kWidth>, 2>;

// A table's values for two packs of x. Adjacent features that share one both get it.
template <bool kAdjacent, int kWidth, class R, class Table>
__device__ __forceinline__ TwoPacks<R, kWidth> load_table(const Table* first, int64_t second,
                                                          bool is_per_pair) {
  if constexpr (kAdjacent) {
    if (is_per_pair) {
      const Pack<Table, kWidth / 2> packs[] = {load_pack<kWidth / 2>(first),
                                               load_pack<kWidth / 2>(first + second)};
      TwoPacks<R, kWidth> values;
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) {
        values[i / kWidth][i % kWidth] = packs[i / kWidth].get(i % kWidth / 2);
      }
      return values;
    }
  }
  return {widened<R>(load_pack<kWidth>(first)), widened<R>(load_pack<kWidth>(first + second))};
}

// With kAdjacent, each pack holds whole pairs. Otherwise the second holds the first's partners.
template <class R, int kWidth, bool kAdjacent>
struct Turner {
  using Values = TwoPacks<R, kWidth>;
  Values cos, sin;

  __device__ __forceinline__ void transpose() {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) set_pair(sin, i, math::transposed(pair(sin, i)));
  }

  __device__ __forceinline__ Values turned(Values x) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      set_pair(x, i, math::rotated(pair(x, i), pair(cos, i), pair(sin, i)));
    }
    return x;
  }

 private:
  // Feature `member` of pair i.
  template <class Packs>
  static __device__ __forceinline__ auto& at(Packs& packs, int i, int member) {
    return kAdjacent ? packs[2 * i / kWidth][2 * i % kWidth + member] : packs[member][i];
  }

  static __device__ __forceinline__ math::Both<R> pair(const Values& packs, int i) {
    return {at(packs, i, 0), at(packs, i, 1)};
  }

  static __device__ __forceinline__ void set_pair(Values& packs, int i, const math::Both<R>& both) {
    at(packs, i, 0) = both[0];
    at(packs, i, 1) = both[1];
  }
};

}  // namespace fused_ops::cuda
