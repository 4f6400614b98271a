// The linear operators for a few rows, as in decoding. What this saves most is the host's time in
// cuBLAS.
#include "api/linear.h"
#include "kernels/few_rows.cuh"
#include "math/gated.h"

namespace fused_ops {
namespace cuda {

// Without a gate, the second of each pair is absent.
template <class T>
struct FewRowsWork {
  Strided<T> x, weights[2], biases[2], result, projections[2];
  int rows, depth, width;
};

struct NoGate {};

template <class T, class Activation>
__device__ __forceinline__ void finish(const FewRowsWork<T>& work, int row, int feature,
                                       Array<float, 2> sums) {
  constexpr bool kIsGated = !std::is_same_v<Activation, NoGate>;
#pragma unroll
  for (int k = 0; k < 1 + kIsGated; ++k) {
    if (work.biases[k].data) sums[k] += load_pack<1>(work.biases[k].at(0, feature)).get(0);
    if (kIsGated && work.projections[k].data) {
      store_pack<1>(work.projections[k].at(row, feature), [&](int) { return sums[k]; });
    }
  }
  if constexpr (kIsGated) {
    sums[0] = math::Gate<Activation, Precision::k16, true>{}.forward(sums[0], sums[1]);
  }
  store_pack<1>(work.result.at(row, feature), [&](int) { return sums[0]; });
}

// Without a bound on the blocks, ptxas saves registers by waiting for each load in turn.
template <class T, class Activation, int kGroups>
__global__ void __launch_bounds__(kFewRowsWarps* kWarpSize, 3)
    few_rows_kernel(const FewRowsWork<T> work) {
  constexpr int kWeights = std::is_same_v<Activation, NoGate> ? 1 : 2;
  const auto start = [](const Strided<T>& matrix, int row, int rows) -> const T* {
    return row < rows ? matrix.at(row, 0) : nullptr;
  };
  const int feature = blockIdx.x * kGroupRows + loaded_row();
  Array<const T*, kWeights> weights;
  Array<const T*, kGroups> x;
  for (int k = 0; k < kWeights; ++k) weights[k] = start(work.weights[k], feature, work.width);
  for (int g = 0; g < kGroups; ++g) x[g] = start(work.x, g * kGroupRows + loaded_row(), work.rows);

  // The kernel before this one is often a norm, which leaves the memory idle. So each thread asks
  // for one line of a small layer's weights meanwhile. A large layer only loses by that.
  constexpr int64_t kSmallLayer = 1 << 23;
  const bool is_small = int64_t{work.depth} * work.width * kWeights <= kSmallLayer;
  constexpr int kLineTerms = 64;
  const int term = (threadIdx.x / kWarpSize * kLanesInRow + lane_in_row()) * kLineTerms;
  for (int k = 0; k < kWeights; ++k) {
    if (is_small && weights[k] && term < work.depth) prefetch_before_waiting(weights[k] + term);
  }
  await_earlier_kernels();
  const Array<float, 2> totals = multiply_rows(weights, x, work.depth);
  if (summed_row() < work.rows && feature < work.width) {
    finish<T, Activation>(work, summed_row(), feature, totals);
  }
}

template <class T, class Activation>
void run_few_rows(Gpu gpu, const GatedProjection& p) {
  static_assert(kFewRows == 2 * kGroupRows);
  const FewRowsWork<T> work{p.x,
                            {p.weights.gate, p.weights.value},
                            {p.biases.gate, p.biases.value},
                            p.product,
                            {p.projections.gate, p.projections.value},
                            int(p.x.rows),
                            int(p.x.columns),
                            int(p.product.columns)};
  const auto kernel = work.rows <= kGroupRows ? few_rows_kernel<T, Activation, 1>
                                              : few_rows_kernel<T, Activation, 2>;
  launch(gpu, kernel, {uint32_t(ceil_div(work.width, kGroupRows)), kFewRowsWarps * kWarpSize},
         work);
}

}  // namespace cuda

void few_rows_projection(Gpu gpu, const GatedProjection& p) {
  math::visit_half_and_activation(p.x.buffer.dtype, p.activation, [&]<class T, class Activation>() {
    cuda::run_few_rows<T, Activation>(gpu, p);
  });
}

void few_rows_linear(Gpu gpu, const Matrix& x, const Matrix& weight, const Matrix& bias,
                     const Matrix& result) {
  visit_dtype(Types<Half, BFloat16>{}, x.buffer.dtype, [&]<class T>() {
    cuda::run_few_rows<T, cuda::NoGate>(
        gpu, {.x = x, .weights = {weight}, .biases = {bias}, .product = result});
  });
}

}  // namespace fused_ops
