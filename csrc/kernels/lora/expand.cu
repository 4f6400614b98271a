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
  int rows, columns, steps, blocks_in_row;
};

// The right factors of four multiplies, whose results are a thread's 8 neighbouring columns. Each
// thread brings ranks 4 * lane_in_row() and the next three.
template <class T>
__device__ __forceinline__ Array<Array<uint32_t, 2>, 4> load_up(const ExpandWork<T>& work,
                                                                int first_column, int first_rank) {
  Array<Array<uint32_t, 2>, 4> right{};
  if (work.up.column_stride == 1) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int column = first_column + transposed_column<4>(word);
      if (column >= work.columns) continue;
      const auto ranks =
          load_pack<4>(work.up.data + column * work.up.row_stride + first_rank + 4 * lane_in_row());
      right[word] = {ranks.words[0], ranks.words[1]};
    }
    return right;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = first_column + lane_in_row() * kPackTerms;
    const int rank = first_rank + transposed_column<2>(half);
    Terms<T> terms{};
    if (column < work.columns)
      terms = load_pack<kPackTerms>(work.up.data + rank * work.up.column_stride + column);
#pragma unroll
    for (int word = 0; word < 4; ++word) right[word][half] = transposed(terms.words[word]);
  }
  return right;
}

template <class T>
__global__ __launch_bounds__(kExpandWarps* kWarpSize,
                             3) void expand_kernel(const __grid_constant__ ExpandWork<T> work) {
#if __CUDA_ARCH__ >= 800
  const int first_row = blockIdx.x / work.blocks_in_row * kExpandRows +
                        threadIdx.x / kWarpSize * 2 * kGroupRows + loaded_row();
  const int first_column = blockIdx.x % work.blocks_in_row * kExpandColumns;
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
    for (int g = 0; g < 2; ++g) {
      const int row = first_row + g * kGroupRows, rank = step * kRankStep + 4 * lane_in_row();
      if (row >= work.rows) continue;
      const auto ranks = load_pack<4>(work.low.data + row * work.low.row_stride + rank);
      left[g] = ranks.words[0], left[2 + g] = ranks.words[1];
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
      addends[g][p] =
          load_pack<kPackTerms>(work.addend.data + row * work.addend.row_stride + column);
    });
  }
  for_each_pack([&](int g, int p, int row, int column) {
    store_pack<kPackTerms>(work.result.data + row * work.result.row_stride + column,
                           [&](int i) { return totals[g][p][i] + addends[g][p].get(i); });
  });
#endif
}

}  // namespace cuda

void expand(Gpu gpu, const Expansion& e) {
  using namespace cuda;
  visit_dtype(Types<Half, BFloat16>{}, e.result.buffer.dtype, [&]<class T>() {
    const ExpandWork<T> work{e.low,
                             e.up,
                             e.addend,
                             e.result,
                             e.masks,
                             int(e.result.rows),
                             int(e.result.columns),
                             int(e.low.columns / kRankStep),
                             int(ceil_div(e.result.columns, kExpandColumns))};
    const uint32_t blocks = work.blocks_in_row * ceil_div(work.rows, kExpandRows);
    launch(gpu, expand_kernel<T>, {blocks, kExpandWarps * kWarpSize}, work);
  });
}

}  // namespace fused_ops
