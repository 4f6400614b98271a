// The gate's backward where the Hopper kernel does not run: one pass that also recomputes the
// product and sums the gradients' columns.
#include "api/linear.h"
#include "kernels/common/sum_kernels.cuh"
#include "math/gated.h"

namespace fused_ops {
namespace cuda {

constexpr int kStripLanes = kSumThreads / kWarpSize;  // Threads that share a strip's rows.

// Gate, value, the product's gradient -> the gate's gradient, the value's gradient, the product.
template <class T>
using StripOperands = Operands<Types<T, T, T>, Types<T, T, T>>;

template <class T>
struct StripWork {
  StripOperands<T> operands;
  Array<int64_t, StripOperands<T>::kCount> row_strides, column_strides;
  int64_t rows, columns;
  uint32_t blocks_in_strip;
  Array<RealOf<T>*, 2> sums;  // Or null.
  int64_t sums_row_stride, sums_column_stride;

  __device__ __forceinline__ StripOperands<T> at(int64_t row, int64_t column) const {
    auto offsets = row_strides;
    for (int k = 0; k < StripOperands<T>::kCount; ++k) {
      offsets[k] = row * row_strides[k] + column * column_strides[k];
    }
    return operands + offsets;
  }
};

// Hopper's memory gains from a third block on a multiprocessor. On sm_120 that would spill.
template <int kWidth, class T>
constexpr int kResidentStripBlocks =
    kIsHopperCode && sizeof(T) < 8 && kWidth * sizeof(T) == kPackBytes ? 3 : 2;

// A block takes a warp's width of packs from each row of one strip.
template <int kWidth, class T, class Activation>
__global__
__launch_bounds__(kSumThreads, kResidentStripBlocks<kWidth, T>) void gate_gradients_kernel(
    const __grid_constant__ StripWork<T> work) {
  using R = RealOf<T>;
  using Operands = StripOperands<T>;
  // With narrow packs, a thread loads several at once to keep the memory busy.
  constexpr int kBatch = kWidth == Operands::kWidest ? 1 : 4;
  const auto differentiate = [](R gate, R value, R grad) {
    return math::Gate<Activation, kPrecisionOf<T>, true>{}.backward_and_product(gate, value, grad);
  };
  const int64_t strip = blockIdx.x / work.blocks_in_strip;
  const int64_t column =
      (int64_t{blockIdx.x % work.blocks_in_strip} * kWarpSize + threadIdx.x) * kWidth;
  const bool active = column < work.columns;
  const int height = active ? min(work.rows - strip * kStripRows, int64_t{kStripRows}) : 0;
  Operands cursor = work.at(strip * kStripRows + threadIdx.y, column);
  auto stride = work.row_strides;
  for (int64_t& step : stride.items) step *= kStripLanes;

  await_earlier_kernels();
  Array<R, 2 * kWidth> sums{};
  FUSED_OPS_NO_UNROLL
  for (int row = threadIdx.y; row < height; row += kBatch * kStripLanes) {
    typename Operands::template Loaded<kWidth> packs[kBatch];
    Operands ahead = cursor;
#pragma unroll
    for (int b = 0; b < kBatch; ++b, ahead = ahead + stride) {
      if (row + b * kStripLanes < height) packs[b] = ahead.template load<kWidth>();
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b, cursor = cursor + stride) {
      if (row + b * kStripLanes >= height) break;
      const auto results = Operands::template apply<kWidth>(differentiate, packs[b]);
      cursor.template store<kWidth>(results);
      for (int i = 0; i < 2 * kWidth; ++i) sums[i] += results[i % kWidth][i / kWidth];
    }
  }

  if (!work.sums[0]) return;
  add_across_y(sums);
  if (!active || threadIdx.y != 0) return;
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) {
    const int64_t offset =
        strip * work.sums_row_stride + (column + i % kWidth) * work.sums_column_stride;
    work.sums[i / kWidth][offset] = sums[i];
  }
}

template <class T>
void run_gate_gradients(Gpu gpu, const Matrix& product_grad, const GateGradients& g) {
  const Matrix matrices[] = {g.projections.gate, g.projections.value, product_grad,
                             g.grads.gate,       g.grads.value,       g.product};
  StripWork<T> work{
      .rows = product_grad.rows,
      .columns = product_grad.columns,
      .sums = {g.strip_sums.gate.data<RealOf<T>>(), g.strip_sums.value.data<RealOf<T>>()},
      .sums_row_stride = g.strip_sums.gate.row_stride,
      .sums_column_stride = g.strip_sums.gate.column_stride};
  for (int k = 0; k < StripOperands<T>::kCount; ++k) {
    if (!matrices[k]) continue;
    work.operands.data[k] = matrices[k].buffer.data;
    work.row_strides[k] = matrices[k].row_stride;
    work.column_strides[k] = matrices[k].column_stride;
  }
  const auto suits = [&](int width) {
    return std::ranges::all_of(matrices, [&](const Matrix& m) { return m.packs_into(width); });
  };
  visit_width<StripOperands<T>>(suits, [&]<int kWidth>() {
    work.blocks_in_strip = ceil_div(work.columns, kWarpSize * kWidth);
    const Grid grid{uint32_t(work.blocks_in_strip * strip_count(work.rows)),
                    {kWarpSize, kStripLanes}};
    visit_type(math::Activations{}, g.activation, [&]<class Activation>() {
      launch(gpu, gate_gradients_kernel<kWidth, T, Activation>, grid, work);
    });
  });
}

}  // namespace cuda

void gate_gradients(Gpu gpu, const Matrix& product_grad, const GateGradients& gradients) {
  visit_float(product_grad.buffer.dtype,
              [&]<class T>() { cuda::run_gate_gradients<T>(gpu, product_grad, gradients); });
}

}  // namespace fused_ops
