// The ways to load the factor of a product that each block has to itself.
//
// open(corner) gives a function that loads one stage: (first term, place, barrier).
#pragma once

#include <climits>
#include <span>

#include "kernels/hopper/problem.cuh"

namespace fused_ops::hopper {

struct InputTraits {
  // Whether the producer's whole warpgroup loads it, and not TMA.
  static constexpr bool kIsGathered = false;
  static constexpr bool kDepthIsRows = false;  // Then that holds of the weights too.
  static constexpr bool kIsRight = false;      // Then the weights are the left factor.
};

struct DenseRows : InputTraits {
  CUtensorMap map;

  static DenseRows of(const Matrix& matrix, int rows) {
    return {{}, make_tensor_map(matrix, rows)};
  }

  __device__ __forceinline__ auto open(Corner corner) const {
    return [this, corner](int depth, SharedAddress to, Barrier landed) {
      Box{map, corner.row, depth}.load(to, landed);
    };
  }
};

// Matrices of equal height, as if they stood side by side. Each starts a new stage, and TMA fills
// the rest of its last one with zeros. So an adapter's rank is just one more stage of a layer's
// sum.
template <int kMost>
struct ChainedRows : InputTraits {
  CUtensorMap maps[kMost];
  int starts[kMost], depth;

  // Matrices without columns, at the end, are left out.
  static ChainedRows of(std::span<const Matrix> matrices, int rows) {
    ChainedRows chain{};
    for (size_t i = 0; i < kMost; ++i) {
      const bool exists = i < matrices.size() && matrices[i].columns > 0;
      chain.starts[i] = exists ? chain.depth : INT_MAX;
      if (!exists) continue;
      chain.maps[i] = make_tensor_map(matrices[i], rows);
      chain.depth += round_up(matrices[i].columns, kStageDepth);
    }
    return chain;
  }

  struct Place {
    int matrix, column;
  };

  __device__ __forceinline__ Place locate(int term) const {
    Place place{0, term};
#pragma unroll
    for (int i = 1; i < kMost; ++i) {
      if (term >= starts[i]) place = {i, term - starts[i]};
    }
    return place;
  }

  __device__ __forceinline__ auto open(Corner corner) const {
    return [this, corner](int term, SharedAddress to, Barrier landed) {
      const auto [matrix, column] = locate(term);
      Box{maps[matrix], corner.row, column}.load(to, landed);
    };
  }
};

struct SortedRows : InputTraits {
  RaggedMap map;

  __device__ __forceinline__ auto open(ExpertCorner corner) const {
    return [this, corner](int depth, SharedAddress to, Barrier landed) {
      map.box(corner.row, corner.end, depth).load(to, landed);
    };
  }
};

// Reads the rows of a matrix by token as if they were sorted. TMA cannot, so threads copy them.
struct Gathered : InputTraits {
  static constexpr bool kIsGathered = true;
  static constexpr int kSize = 128;  // A stage has so many rows of it, or so many columns.
  static constexpr int kChunkColumns = 8, kRowsAtOnce = kWarpSize / 8;

  const uint16_t* data;
  const int32_t* pair_of_row;
  int32_t row_stride, columns, top;

  Gathered(const Matrix& matrix, const Routing& routing)
      : data(matrix.data<uint16_t>()),
        pair_of_row(routing.pair_of_row),
        row_stride(matrix.row_stride),
        columns(matrix.columns),
        top(routing.top) {}

  // Both give -1 beyond the expert's rows.
  __device__ __forceinline__ int pair_at(int row, int end) const {
    return row < end ? pair_of_row[row] : -1;
  }

  __device__ __forceinline__ int token_of(int pair) const { return pair < 0 ? -1 : pair / top; }

  // Eight lanes copy one row of a box, or zeros. Lane `source` has its token.
  __device__ __forceinline__ void copy_row(SharedAddress box, int row, int own_token, int source,
                                           int first_column) const {
    const int token = __shfl_sync(~0u, own_token, source), chunk = lane() % 8;
    const int column = first_column + chunk * kChunkColumns;
    asm volatile(
        "{ .reg .pred absent; setp.ne.b32 absent, %2, 0;"
        "  cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(swizzled(box, row, chunk)),
        "l"(data + column + int64_t{token} * row_stride), "r"(int{token < 0 || column >= columns})
        : "memory");
  }

  static __device__ __forceinline__ int own_warp() {
    return threadIdx.x % kWarpgroupThreads / kWarpSize;
  }
};

// A tile's rows are tokens, the same in every stage.
struct GatheredRows : Gathered {
  using Gathered::Gathered;

  __device__ __forceinline__ auto open(ExpertCorner corner) const {
    const int own_token =
        token_of(pair_at(corner.row + own_warp() * kWarpSize + lane(), corner.end));
    return [this, own_token](int depth, SharedAddress to, Barrier landed) {
#pragma unroll
      for (int i = 0; i < kWarpSize; i += kRowsAtOnce) {
        const int row = i + lane() / 8;
        copy_row(to + own_warp() * kWarpSize * kBoxRowBytes, row, own_token, row, depth);
      }
      landed.arrive_after_copies();
    };
  }
};

// The sum runs over tokens, so each stage has others.
template <bool kIsRight_>
struct GatheredTerms : Gathered {
  static constexpr bool kDepthIsRows = true, kIsRight = kIsRight_;
  static constexpr int kWarpRows = kStageDepth / kWarpgroupWarps;
  using Gathered::Gathered;

  __device__ __forceinline__ auto open(ExpertCorner corner) const {
    // A warp's lanes hold its tokens for two stages, and have asked for the next two's pairs.
    const int end = corner.end, column = kIsRight ? corner.column : corner.row;
    const int own_row = corner.first + lane() / kWarpRows * kStageDepth + own_warp() * kWarpRows +
                        lane() % kWarpRows;
    return [this, column, own_row, end, own_token = 0, next_pair = pair_at(own_row, end)](
               int depth, SharedAddress to, Barrier landed) mutable {
      const int half = depth / kStageDepth % 2;
      if (half == 0) {
        own_token = token_of(next_pair);
        next_pair = pair_at(own_row + depth + 2 * kStageDepth, end);
      }
#pragma unroll
      for (int i = 0; i < kWarpRows; i += kRowsAtOnce) {
#pragma unroll
        for (int box = 0; box < kSize / kBoxColumns; ++box) {
          const int row = i + lane() / 8;
          copy_row(to + box * kWeightBoxBytes + own_warp() * kWarpRows * kBoxRowBytes, row,
                   own_token, half * kWarpRows + row, column + box * kBoxColumns);
        }
      }
      landed.arrive_after_copies();
    };
  }
};

}  // namespace fused_ops::hopper
