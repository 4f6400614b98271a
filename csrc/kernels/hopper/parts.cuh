// What epilogues are made of, besides the tile loads and stores of staging.cuh: vectors along a
// tile's columns or rows, reductions, and the walk over a warp's fragments.
#pragma once

#include "kernels/hopper/problem.cuh"
#include "kernels/hopper/staging.cuh"

namespace fused_ops::hopper {

// A thread holds two of a fragment's rows, which are its halves 0 and 1.
__device__ __forceinline__ int half_of(int element) { return element / 2 % 2; }
__device__ __forceinline__ int row_of(int half) { return lane() / 4 + 8 * half; }

// A value for each column of a tile, such as a bias. Each lane fetches two columns of each box
// before the multiplies, so that they arrive meanwhile.
template <class T, class Tiling>
class ColumnVector {
 public:
  // `vector` is null or 4-byte aligned, and has an even `size`. The box starts at its `column`.
  __device__ __forceinline__ void fetch(int box, const uint16_t* vector, int column, int size) {
    column += 2 * lane();
    words_[box] = vector && column < size ? *reinterpret_cast<const uint32_t*>(vector + column) : 0;
  }

  // For any other vector. element(column) gives the bits of one value.
  template <class Element>
  __device__ __forceinline__ void fetch_each(int box, int column, Element element) {
    column += 2 * lane();
    words_[box] = element(column) | element(column + 1) << 16;
  }

  // Replaces each accumulator by combine(accumulator, its column's value).
  template <class Combine>
  __device__ __forceinline__ void apply(typename Tiling::Accumulators& accumulators,
                                        Combine combine) const {
#pragma unroll
    for (int box = 0; box < Tiling::kBoxes; ++box) {
#pragma unroll
      for (int chunk = 0; chunk < kBoxColumns / 8; ++chunk) {
        const uint32_t word = __shfl_sync(~0u, words_[box], 4 * chunk + lane() % 4);
#pragma unroll
        for (int i = 0; i < 4 * Tiling::kRowBlocks; ++i) {
          float& value = accumulators[i / 4][box][4 * chunk + i % 4];
          value = combine(value, cuda::unpack_half<T>(word, i % 2));
        }
      }
    }
  }

  __device__ __forceinline__ void add_to(typename Tiling::Accumulators& accumulators) const {
    apply(accumulators, [](float sum, float own) { return sum + own; });
  }

 private:
  uint32_t words_[Tiling::kBoxes];
};

// A value for each of a warp's rows, such as a target or a score. Each lane fetches one.
template <class Value, class Tiling>
struct RowVector {
  static_assert(Tiling::kRowBlocks * kFragmentRows <= kWarpSize);
  Value own;

  template <class ValueAt>
  __device__ __forceinline__ void fetch(int first_row, ValueAt value_at) {
    const int block = lane() / kFragmentRows % Tiling::kRowBlocks;
    own = value_at(first_row + block * kMmaRows + lane() % kFragmentRows);
  }

  __device__ __forceinline__ Value at(int block, int half) const {
    return __shfl_sync(~0u, own, block * kFragmentRows + row_of(half));
  }
};

// Combines the values of the four lanes that share a row, and gives the result to each.
template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

// Adds columns 2 * lane and 2 * lane + 1 of a fragment in an Outbox's buffer to `sums`.
template <class T>
__device__ __forceinline__ void add_columns(SharedAddress buffer, float2& sums) {
#pragma unroll
  for (int row = 0; row < kFragmentRows; ++row) {
    uint32_t word;
    asm volatile("ld.shared.b32 %0, [%1];"
                 : "=r"(word)
                 : "r"(swizzled(buffer, row, lane() / 4) + lane() % 4 * 4)
                 : "memory");
    sums.x += cuda::unpack_half<T>(word, 0);
    sums.y += cuda::unpack_half<T>(word, 1);
  }
}

// For sums down the columns. A strip is the rows that one warp holds of one tile.
template <class Tiling>
__device__ __forceinline__ int strip_of(int row) {
  return row / Tiling::kRows * kWarpgroupWarps + row % kMmaRows / kFragmentRows;
}

// Of a warp's fragments, counted along their rows.
template <class Tiling>
__device__ __forceinline__ Corner fragment_corner(Corner corner, uint32_t fragment) {
  return {corner.row + int(fragment / Tiling::kBoxes) * kMmaRows,
          corner.column + int(fragment % Tiling::kBoxes) * kBoxColumns};
}

// Takes the accumulators' next kTaken fragments. A loop cannot index registers, so they move up.
template <int kTaken, int kRowBlocks, int kBoxes>
__device__ __forceinline__ void move_up(Array<Array<Fragment, kBoxes>, kRowBlocks>& accumulators) {
#pragma unroll
  for (int i = kTaken; i < kRowBlocks * kBoxes; ++i) {
    accumulators[(i - kTaken) / kBoxes][(i - kTaken) % kBoxes] =
        accumulators[i / kBoxes][i % kBoxes];
  }
}

// Stores gate and value for the backward, at box_of(0) and box_of(1).
template <class T, int kBuffers, class BoxOf>
__device__ __forceinline__ void store_projections(Outbox<T, kBuffers>& outbox, BoxOf box_of,
                                                  const Fragment& gate, const Fragment& value) {
  outbox.send(box_of(0), [&](int i) { return gate[i]; });
  outbox.send(box_of(1), [&](int i) { return value[i]; });
}

// The whole epilogue of a product that is stored as it is. The problem says which rows it `wants`,
// where each `result_box` lies, and whether it has a `bias` of `width` elements.
template <class Problem, class T, class Tiling, bool kHasBias = false>
class StoreEpilogue {
  using Stores = Outbox<T, /*kBuffers=*/2>;

 public:
  static constexpr int kBytes = Stores::kBytes;

  __device__ StoreEpilogue(const Problem& problem, SharedAddress buffers, Barrier)
      : problem_(problem), outbox_(buffers) {}

  __device__ __forceinline__ void prepare(Corner corner) {
    if constexpr (kHasBias) {
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        bias_.fetch(box, problem_.bias, corner.column + box * kBoxColumns, problem_.width);
      }
    }
  }

  template <class AnyCorner>
  __device__ __forceinline__ void finish(AnyCorner corner,
                                         typename Tiling::Accumulators& accumulators) {
    if constexpr (kHasBias) {
      if (problem_.bias) bias_.add_to(accumulators);
    }
#pragma unroll
    for (int block = 0; block < Tiling::kRowBlocks; ++block, corner.row += kMmaRows) {
      if (!problem_.wants(corner)) break;
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        outbox_.send(problem_.result_box(corner, box),
                     [&](int i) { return accumulators[block][box][i]; });
      }
    }
  }

 private:
  const Problem& problem_;
  Stores outbox_;
  ColumnVector<T, Tiling> bias_;
};

}  // namespace fused_ops::hopper
