// Products that are only as wide as an adapter's rank, so that reading the wide factor is their
// whole cost. A block takes a strip of its rows and 512 of its columns, for one step of the rank.
// It leaves partial sums, which convert.cu adds in a fixed order.
#include <algorithm>
#include <utility>
#include <vector>

#include "api/lora.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/mma.cuh"

namespace fused_ops {
namespace cuda {

constexpr int kNarrowWarps = 8, kNarrowThreads = kNarrowWarps * kWarpSize, kResidentBlocks = 2;
constexpr int kWarpPacks = 2, kBlockColumns = kNarrowWarps * kWarpPacks * kWarpTerms;
constexpr int kRoundGroups = 4, kRoundRows = kRoundGroups * kGroupRows;
constexpr int kMostNarrowSteps = 12;

// One step of one adapter's rank. A thread's results are always ranks 4 * lane_in_row() and on.
template <class T>
struct NarrowStep {
  Strided<T> wide, terms;
  const uint8_t* mask;
  T* copy;
  Matrix factor;
  float *low_sums, *outer_sums;  // By block of columns and row, and by strip and column.
  int columns;
};

template <class T>
struct NarrowWork {
  int rows, strip_rows;
  NarrowStep<T> steps[kMostNarrowSteps];
};

// Rounds 8 neighbours in one column of the factor to T.
template <class T>
__device__ __forceinline__ Terms<T> load_factor(const Matrix& factor, int first, int rank) {
  Terms<T> terms{};
  if (first >= factor.rows || rank >= factor.columns) return terms;
  Floats<float>(factor.buffer.data, factor.buffer.dtype).visit([&](auto* data) {
    data += first * factor.row_stride + rank * factor.column_stride;
    if (factor.row_stride == 1 && reinterpret_cast<uintptr_t>(data) % kPackBytes == 0) {
      terms.fill([pack = load_pack<kPackTerms>(data)](int i) { return pack.get(i); });
    } else {
      terms.fill([&](int i) { return load_pack<1>(data + i * factor.row_stride).get(0); });
    }
  });
  return terms;
}

// The rows that a thread works on at once.
template <class T, bool kHasOuter, bool kIsMasked>
struct Round {
  Terms<T> wide[kRoundGroups][kWarpPacks];
  uint2 mask[kRoundGroups][kWarpPacks];
  Pack<T, 4> terms[kRoundGroups];

  __device__ __forceinline__ void load(const NarrowStep<T>& step, int first, int end, int column) {
#pragma unroll
    for (int g = 0; g < kRoundGroups; ++g) {
      const int row = first + g * kGroupRows + loaded_row();
      const T* const from = step.wide.data + row * step.wide.row_stride + column;
      const uint8_t* const flags = step.mask + int64_t{row} * step.columns + column;
#pragma unroll
      for (int p = 0; p < kWarpPacks; ++p) {
        const bool exists = row < end && column + p * kWarpTerms < step.columns;
        wide[g][p] = exists ? load_once(from + p * kWarpTerms) : Terms<T>{};
        if constexpr (kIsMasked) {
          mask[g][p] = exists && step.mask ? *reinterpret_cast<const uint2*>(flags + p * kWarpTerms)
                                           : uint2{0x01010101, 0x01010101};
        }
      }
      if constexpr (kHasOuter) {
        const T* const own = step.terms.data + row * step.terms.row_stride + 4 * lane_in_row();
        terms[g] = row < end ? load_pack<4>(own) : Pack<T, 4>{};
      }
    }
  }

  __device__ __forceinline__ void copy(const NarrowStep<T>& step, int first, int end, int column) {
#pragma unroll
    for (int i = 0; i < kRoundGroups * kWarpPacks; ++i) {
      const int g = i / kWarpPacks, p = i % kWarpPacks;
      const int row = first + g * kGroupRows + loaded_row(), own = column + p * kWarpTerms;
      if (row < end && own < step.columns) {
        store_pack(step.copy + int64_t{row} * step.columns + own, wide[g][p]);
      }
    }
  }

  // A flag is one byte, 0 or 1. Doubled and multiplied by 255, it covers its element.
  __device__ __forceinline__ void drop() {
#pragma unroll
    for (int i = 0; i < kRoundGroups * kWarpPacks * 4; ++i) {
      const int g = i / 4 / kWarpPacks, p = i / 4 % kWarpPacks, word = i % 4;
      const uint32_t flags = word < 2 ? mask[g][p].x : mask[g][p].y;
      wide[g][p].words[word] &= __byte_perm(flags * 255, 0, word % 2 ? 0x3322 : 0x1100);
    }
  }

  // The sum runs down the rows, so both factors are transposed first.
  __device__ __forceinline__ void add_outer(Array<float, 4> (&sums)[kWarpPacks][2][2]) const {
#pragma unroll
    for (int g = 0; g < kRoundGroups; g += 2) {
      Array<uint32_t, 2> right[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) right[i / 2][i % 2] = transposed(terms[g + i % 2].words[i / 2]);
#pragma unroll
      for (int i = 0; i < kWarpPacks * 2; ++i) {
        const int p = i / 2, pair = i % 2;
        Array<uint32_t, 4> left;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          left[k] = transposed(wide[g + k / 2][p].words[2 * pair + k % 2]);
        mma<T>(sums[p][pair][0], left, right[0]);
        mma<T>(sums[p][pair][1], left, right[1]);
      }
    }
  }
};

// A thread's four ranks, from the sums of two multiplies, for the first or the second group of
// rows.
__device__ __forceinline__ float4 own_ranks(const Array<float, 4> (&sums)[2], int group) {
  return {sums[0][2 * group], sums[0][2 * group + 1], sums[1][2 * group], sums[1][2 * group + 1]};
}

template <class T, bool kHasLow, bool kHasOuter, bool kIsMasked>
__global__ __launch_bounds__(kNarrowThreads, kResidentBlocks) void narrow_kernel(
    const __grid_constant__ NarrowWork<T> work) {
#if __CUDA_ARCH__ >= 800
  // Steps come first in the grid, so those that share a wide matrix find it in the L2 cache.
  const NarrowStep<T>& step = work.steps[blockIdx.x];
  const int warp = threadIdx.x / kWarpSize;
  const int warp_column = blockIdx.y * kBlockColumns + warp * kWarpPacks * kWarpTerms;
  const int column = warp_column + lane_in_row() * kPackTerms;
  const int start = blockIdx.z * work.strip_rows, end = min(start + work.strip_rows, work.rows);
  await_earlier_kernels();
  if (blockIdx.y * kBlockColumns >= step.columns) return;

  Round<T, kHasOuter, kIsMasked> round;
  round.load(step, start, end, column);
  Terms<T> factor[kWarpPacks][2];
#pragma unroll
  for (int i = 0; kHasLow && i < kWarpPacks * 2; ++i) {
    factor[i / 2][i % 2] =
        load_factor<T>(step.factor, column + i / 2 * kWarpTerms, transposed_column<2>(i % 2));
  }

  // Two buffers take turns, so that one barrier in each round is enough.
  __shared__ float4 shares[2][kNarrowWarps][kRoundGroups][kWarpSize];
  Array<float, 4> outer[kWarpPacks][2][2] = {};
  FUSED_OPS_NO_UNROLL
  for (int first = start, turn = 0; first < end; first += kRoundRows, turn ^= 1) {
    if (!kHasOuter && step.copy) round.copy(step, first, end, column);
    if constexpr (kIsMasked) round.drop();
    if constexpr (kHasOuter) round.add_outer(outer);
#pragma unroll
    for (int g = 0; kHasLow && g < kRoundGroups; g += 2) {
      Array<float, 4> sums[2] = {};
#pragma unroll
      for (int i = 0; i < kWarpPacks * 2; ++i) {
        multiply<T>(sums[i % 2], round.wide[g][i / 2], round.wide[g + 1][i / 2],
                    factor[i / 2][i % 2]);
      }
      shares[turn][warp][g][threadIdx.x % kWarpSize] = own_ranks(sums, 0);
      shares[turn][warp][g + 1][threadIdx.x % kWarpSize] = own_ranks(sums, 1);
    }
    round.load(step, first + kRoundRows, end, column);

    if constexpr (kHasLow) {
      static_assert(kRoundRows * kRankStep == 2 * kNarrowThreads);
      __syncthreads();
      float2 total{};
#pragma unroll
      for (int w = 0; w < kNarrowWarps; ++w) {
        const float2 share = reinterpret_cast<const float2*>(shares[turn][w])[threadIdx.x];
        total.x += share.x, total.y += share.y;
      }
      float* const to = step.low_sums + (int64_t{blockIdx.y} * work.rows + first) * kRankStep;
      if (first + 2 * threadIdx.x / kRankStep < end)
        reinterpret_cast<float2*>(to)[threadIdx.x] = total;
    }
  }

#pragma unroll
  for (int i = 0; kHasOuter && i < kWarpPacks * 4; ++i) {
    const int p = i / 4, word = i % 4;
    const int own = warp_column + p * kWarpTerms + transposed_column<4>(word);
    float* const to = step.outer_sums + (int64_t{blockIdx.z} * step.columns + own) * kRankStep;
    if (own < step.columns) {
      reinterpret_cast<float4*>(to)[lane_in_row()] = own_ranks(outer[p][word / 2], word % 2);
    }
  }
#endif
}

// Tall strips leave few partial sums. So one wave of blocks is best, if that can fill the GPU.
int64_t choose_strip_rows(int64_t rows, int64_t blocks_in_strip, int multiprocessors) {
  const int64_t wave = kResidentBlocks * multiprocessors;
  const int64_t blocks = 6 * blocks_in_strip <= wave ? wave : 4 * wave;
  return round_up(ceil_div(rows, std::max<int64_t>(blocks / blocks_in_strip, 1)), kRoundRows);
}

template <class T>
void run_narrow(Gpu gpu, std::span<const NarrowProducts> products,
                std::span<const Conversion> others) {
  const bool has_low = bool(products[0].low), has_outer = bool(products[0].outer);
  const bool is_masked = std::ranges::any_of(products, [](auto& p) { return bool(p.mask); });
  const auto rank_of = [&](const NarrowProducts& p) { return (has_low ? p.low : p.terms).columns; };
  const int64_t rows = products[0].wide.rows;
  int64_t blocks_in_strip = 0, all_columns = 0, widest = 0;
  for (const NarrowProducts& p : products) {
    blocks_in_strip += rank_of(p) / kRankStep * ceil_div(p.wide.columns, kBlockColumns);
    all_columns += rank_of(p) / kRankStep * p.wide.columns;
    widest = std::max(widest, p.wide.columns);
  }
  const int64_t strip_rows =
      choose_strip_rows(rows, blocks_in_strip, device_info(gpu.device).multiprocessors);
  const int64_t strips = ceil_div(rows, strip_rows);
  const int64_t partial_rows = has_low * blocks_in_strip * rows + has_outer * strips * all_columns;
  const auto scratch = gpu.allocate(gpu.device, partial_rows * kRankStep * sizeof(float));

  std::vector<Conversion> conversions(others.begin(), others.end());
  float* unused = reinterpret_cast<float*>(scratch.get());
  // Makes room for the partial sums of one step of `result`, of which `rank` columns are no
  // padding.
  const auto partial_sums = [&](const Matrix& result, int64_t first, int64_t rank, double scale,
                                int64_t parts) {
    const Matrix to =
        result.slice_columns(first, std::min<int64_t>(result.columns - first, kRankStep));
    const Buffer buffer{reinterpret_cast<char*>(unused), DType::kFloat32, sizeof(float)};
    conversions.push_back(
        {{buffer, to.rows, rank, kRankStep}, to, scale, parts, to.rows * kRankStep});
    return std::exchange(unused, unused + parts * to.rows * kRankStep);
  };

  const auto kernel =
      has_low && has_outer ? narrow_kernel<T, true, true, false>
      : has_low
          ? (is_masked ? narrow_kernel<T, true, false, true> : narrow_kernel<T, true, false, false>)
          : (is_masked ? narrow_kernel<T, false, true, true>
                       : narrow_kernel<T, false, true, false>);
  NarrowWork<T> work{int(rows), int(strip_rows)};
  uint32_t count = 0;
  const auto launch_steps = [&] {
    const dim3 blocks(std::exchange(count, 0), ceil_div(widest, kBlockColumns), strips);
    launch(gpu, kernel, {blocks, kNarrowThreads}, work);
  };
  for (const NarrowProducts& p : products) {
    for (int64_t first = 0; first < rank_of(p); first += kRankStep) {
      const int64_t rank =
          std::min<int64_t>((has_low ? p.factor : p.outer).columns - first, kRankStep);
      const int64_t blocks = ceil_div(p.wide.columns, kBlockColumns);
      work.steps[count++] = {
          p.wide,
          p.terms.slice_columns(first, kRankStep),
          p.mask.data<uint8_t>(),
          first == 0 ? p.copy.data<T>() : nullptr,
          p.factor.slice_columns(first, rank),
          has_low ? partial_sums(p.low, first, rank, p.low_scale, blocks) : nullptr,
          has_outer ? partial_sums(p.outer, first, rank, p.outer_scale, strips) : nullptr,
          int(p.wide.columns)};
      if (count == kMostNarrowSteps) launch_steps();
    }
  }
  if (count > 0) launch_steps();
  convert(gpu, conversions);
}

}  // namespace cuda

void narrow_products(Gpu gpu, std::span<const NarrowProducts> products,
                     std::span<const Conversion> others) {
  visit_dtype(Types<Half, BFloat16>{}, products[0].wide.buffer.dtype,
              [&]<class T>() { cuda::run_narrow<T>(gpu, products, others); });
}

}  // namespace fused_ops
