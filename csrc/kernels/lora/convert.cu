// All the small work around an adapter's products in one launch: sums, scales, casts and padding.
#include <algorithm>

#include "api/lora.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"

namespace fused_ops {
namespace cuda {

constexpr int kConvertThreads = 256, kConvertedAtOnce = 4, kMostConversions = 12, kPartsAtOnce = 8;

// A long sum would keep one thread waiting for each load in turn, so several lanes share it.
FUSED_OPS_INLINE int lanes_in_sum(const Conversion& c) {
  return c.parts > 2 * kPartsAtOnce ? 8 : 1;
}

// Adds every `lanes`-th part of a thread's elements, from its `first` part on.
template <class R>
__device__ __forceinline__ Array<R, kConvertedAtOnce> add_parts(const Conversion& c, const R* from,
                                                                int first, int lanes) {
  Array<R, kConvertedAtOnce> sums{};
  FUSED_OPS_NO_UNROLL
  for (; first < c.parts; first += kPartsAtOnce * lanes) {
    Pack<R, kConvertedAtOnce> packs[kPartsAtOnce] = {};
#pragma unroll
    for (int p = 0; p < kPartsAtOnce; ++p) {
      const int part = first + p * lanes;
      if (part < c.parts) packs[p] = load_pack<kConvertedAtOnce>(from + part * c.part_stride);
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce * kConvertedAtOnce; ++i) {
      sums[i % kConvertedAtOnce] += packs[i / kConvertedAtOnce].get(i % kConvertedAtOnce);
    }
  }
  return sums;
}

// A thread converts neighbours in one row.
template <class R>
__global__ __launch_bounds__(kConvertThreads, 4) void convert_kernel(
    const __grid_constant__ Array<Conversion, kMostConversions> all) {
  const Conversion& c = all[blockIdx.y];
  const int lanes = lanes_in_sum(c), lane = threadIdx.x & (lanes - 1);
  const int64_t packs_in_row = (c.to.columns + kConvertedAtOnce - 1) / kConvertedAtOnce;
  const int64_t pack = (int64_t{blockIdx.x} * kConvertThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const int64_t row = pack / packs_in_row, first = (pack - row * packs_in_row) * kConvertedAtOnce;
  const int count = row < c.from.rows ? min(c.from.columns - first, int64_t{kConvertedAtOnce}) : 0;
  const int64_t offset = row * c.from.row_stride + first * c.from.column_stride;
  await_earlier_kernels();

  Array<R, kConvertedAtOnce> sums{};
  if (c.parts == 1) {
    Floats<R>(c.from.buffer.data, c.from.buffer.dtype).visit([&](auto* from) {
#pragma unroll
      for (int i = 0; i < kConvertedAtOnce; ++i) {
        if (i < count) sums[i] = load_pack<1>(from + offset + i * c.from.column_stride).get(0);
      }
    });
  } else if (std::is_same_v<R, float> && count > 0) {
    sums = add_parts(c, reinterpret_cast<const R*>(c.from.buffer.data) + offset, lane, lanes);
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (R& sum : sums.items) sum += __shfl_xor_sync(~0u, sum, distance);
  }

  if (row >= c.to.rows || lane > 0) return;
  Floats<R>(c.to.buffer.data, c.to.buffer.dtype).visit([&](auto* to) {
    to += row * c.to.row_stride + first * c.to.column_stride;
#pragma unroll
    for (int i = 0; i < kConvertedAtOnce; ++i) {
      if (first + i >= c.to.columns) break;
      const R value = i < count ? sums[i] * R(c.scale) : 0;
      store_pack<1>(to + i * c.to.column_stride, [&](int) { return value; });
    }
  });
}

}  // namespace cuda

void convert(Gpu gpu, std::span<const Conversion> conversions) {
  using namespace cuda;
  Array<Conversion, kMostConversions> batch;
  uint32_t count = 0;
  int64_t threads = 0;
  const auto launch_batch = [&] {
    visit_arithmetic(batch[0].to.buffer.dtype, [&]<class R>() {
      const dim3 blocks(ceil_div(threads, kConvertThreads), count);
      launch(gpu, convert_kernel<R>, {blocks, kConvertThreads}, batch);
    });
    count = threads = 0;
  };
  for (const Conversion& c : conversions) {
    if (c.to.rows == 0 || c.to.columns == 0) continue;
    threads =
        std::max(threads, c.to.rows * ceil_div(c.to.columns, kConvertedAtOnce) * lanes_in_sum(c));
    batch[count++] = c;
    if (count == kMostConversions) launch_batch();
  }
  if (count > 0) launch_batch();
}

}  // namespace fused_ops
