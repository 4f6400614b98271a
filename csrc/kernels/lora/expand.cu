// The adapters' term at the output's full width, in one pass that also applies their dropout masks.
// The base layer's product then adds to it.
#include "api/lora.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/mma.cuh"

namespace fused_ops {
namespace cuda {

// A warp takes 16 rows by 64 columns. Warps above each other share `up` in the L1 cache.
constexpr int kExpandWarps = 8, kExpandRows = kExpandWarps * 2 * kGroupRows;
constexpr int kExpandPacks = 2, kExpandColumns = kExpandPacks * kWarpTerms;

template <class T>
struct ExpandWork {
  Strided<T> low, up, addend, result;
  Array<const uint8_t*, Expansion::kMostSteps> masks;
  int rows, columns, steps, blocks_in_row, across, pre;
};

// The right factors of four multiplies, whose results are a thread's 8 neighbouring columns.
template <class T>
__device__ __forceinline__ Array<Array<uint32_t, 2>, 4> load_up(const ExpandWork<T>& work,
                                                                int first_column, int first_rank) {
  Array<Array<uint32_t, 2>, 4> right{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = first_rank + half * kGroupRows;
    if (work.up.column_stride == 1) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int column = first_column + transposed_column<4>(word);
        if (column >= work.columns) continue;
        right[word][half] = load_pack<2>(work.up.at(column, rank + 2 * lane_in_row())).words[0];
      }
    } else {
      const int column = first_column + lane_in_row() * kPackTerms;
      Terms<T> terms{};
      if (column < work.columns)
        terms = load_pack<kPackTerms>(work.up.at(column, rank + loaded_row()));
#pragma unroll
      for (int word = 0; word < 4; ++word) right[word][half] = transposed(terms.words[word]);
    }
  }
  return right;
}

template <class T>
__global__ __launch_bounds__(kExpandWarps* kWarpSize,
                             3) void expand_kernel(const __grid_constant__ ExpandWork<T> work) {
#if __CUDA_ARCH__ >= 800
  const int warp = threadIdx.x / kWarpSize;
  const int first_row =
      (blockIdx.x / work.blocks_in_row * (kExpandWarps / work.across) + warp / work.across) * 2 *
          kGroupRows +
      loaded_row();
  const int first_column =
      (blockIdx.x % work.blocks_in_row * work.across + warp % work.across) * kExpandColumns;
  // Calls visit(group of rows, pack, row, column) for each of this thread's packs that exists.
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kExpandPacks; ++i) {
      const int g = i / kExpandPacks, p = i % kExpandPacks, row = first_row + g * kGroupRows;
      const int column = first_column + p * kWarpTerms + lane_in_row() * kPackTerms;
      if (row < work.rows && column < work.columns) visit(g, p, row, column);
    }
  };
  await_earlier_kernels();

  // The steps take their turns, so the L2 cache fetches all that is read once meanwhile.
  if (work.pre)
    for_each_pack([&](int, int p, int row, int column) {
      if (p > 0 || lane_in_row() > 0) return;
      if (work.addend.row_stride > 0) prefetch_line(work.addend.at(row, column));
      for (int step = 1; step < work.steps; ++step) {
        if (work.masks[step])
          prefetch_line(work.masks[step] + int64_t{row} * work.columns + column);
      }
    });
  float totals[2][kExpandPacks][kPackTerms] = {};
  FUSED_OPS_NO_UNROLL
  for (int step = 0; step < work.steps; ++step) {
    const uint8_t* const mask = work.masks[step];
    uint2 flags[2][kExpandPacks] = {};
    for_each_pack([&](int g, int p, int row, int column) {
      flags[g][p] =
          mask ? *reinterpret_cast<const uint2*>(mask + int64_t{row} * work.columns + column)
               : uint2{~0u, ~0u};
    });
    Array<uint32_t, 4> left{};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int row = first_row + k % 2 * kGroupRows;
      const int rank = step * kRankStep + k / 2 * kGroupRows + 2 * lane_in_row();
      if (row < work.rows) left[k] = load_pack<2>(work.low.at(row, rank)).words[0];
    }
#pragma unroll
    for (int p = 0; p < kExpandPacks; ++p) {
      const auto right = load_up(work, first_column + p * kWarpTerms, step * kRankStep);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Array<float, 4> sums{};
        mma<T>(sums, left, right[word]);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int g = k / 2, i = 2 * word + k % 2;
          const uint32_t four = i < 4 ? flags[g][p].x : flags[g][p].y;
          if (four & 0xffu << i % 4 * 8) totals[g][p][i] += sums[k];
        }
      }
    }
  }
  Terms<T> addends[2][kExpandPacks] = {};
  if (work.addend.data) {
    for_each_pack([&](int g, int p, int row, int column) {
      addends[g][p] = load_pack<kPackTerms>(work.addend.at(row, column));
    });
  }
  for_each_pack([&](int g, int p, int row, int column) {
    store_pack<kPackTerms>(work.result.at(row, column),
                           [&](int i) { return totals[g][p][i] + addends[g][p].get(i); });
  });
#endif
}

}  // namespace cuda

void expand(Gpu gpu, const Expansion& e) {
  using namespace cuda;
  visit_dtype(Types<Half, BFloat16>{}, e.result.buffer.dtype, [&]<class T>() {
    const int across = getenv("X_ACROSS") ? atoi(getenv("X_ACROSS")) : 4;
    const ExpandWork<T> work{e.low,
                             e.up,
                             e.addend,
                             e.result,
                             e.masks,
                             int(e.result.rows),
                             int(e.result.columns),
                             int(e.low.columns / kRankStep),
                             int(ceil_div(e.result.columns, kExpandColumns * across)),
                             across,
                             !getenv("X_NOPRE")};
    const uint32_t blocks = work.blocks_in_row * ceil_div(work.rows, kExpandRows / across);
    launch(gpu, expand_kernel<T>, {blocks, kExpandWarps * kWarpSize}, work);
  });
}

}  // namespace fused_ops
