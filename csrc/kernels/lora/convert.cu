// All the small work around an adapter's products in one launch: sums, scales, casts and padding.
#include <algorithm>

#include "api/lora.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"

namespace fused_ops {
namespace cuda {

constexpr int kConvertThreads = 256, kConvertedAtOnce = 4, kMostConversions = 12;

// A thread converts neighbours in one row.
template <class R>
__global__ __launch_bounds__(kConvertThreads) void convert_kernel(
    const __grid_constant__ Array<Conversion, kMostConversions> all) {
  const Conversion& c = all[blockIdx.y];
  const int64_t threads_in_row = (c.to.columns + kConvertedAtOnce - 1) / kConvertedAtOnce;
  const int64_t thread = int64_t{blockIdx.x} * kConvertThreads + threadIdx.x;
  const int64_t row = thread / threads_in_row, first = thread % threads_in_row * kConvertedAtOnce;
  await_earlier_kernels();
  if (row >= c.to.rows) return;

  Array<R, kConvertedAtOnce> sums{};
  const int count = row < c.from.rows ? min(c.from.columns - first, int64_t{kConvertedAtOnce}) : 0;
  Floats<R>(c.from.buffer.data, c.from.buffer.dtype).visit([&](auto* from) {
    from += row * c.from.row_stride + first * c.from.column_stride;
#pragma unroll 8
    for (int part = 0; part < int(c.parts); ++part, from += c.part_stride) {
#pragma unroll
      for (int i = 0; i < kConvertedAtOnce; ++i) {
        sums[i] += i < count ? load_pack<1>(from + i * c.from.column_stride).get(0) : 0;
      }
    }
  });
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
    threads = std::max(threads, c.to.rows * ceil_div(c.to.columns, kConvertedAtOnce));
    batch[count++] = c;
    if (count == kMostConversions) launch_batch();
  }
  if (count > 0) launch_batch();
}

}  // namespace fused_ops
