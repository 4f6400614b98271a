// The linear operators for a few rows, as in decoding. The weights are read once, straight into the
// tensor cores' registers. What this saves most is the host's time in cuBLAS.
#include "api/linear.h"
#include "core/map_plan.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "math/gated.h"

namespace fused_ops {
namespace cuda {

// A multiply takes 8 rows of x, and 8 rows of each weight. Four lanes share a row.
constexpr int kGroupRows = 8, kLanesInRow = kWarpSize / kGroupRows;
constexpr int kPackTerms = kPackBytes / 2, kWarpTerms = kLanesInRow * kPackTerms;
constexpr int kFewRowsWarps = 8;  // They share the sums of a block's 8 features.

template <class T>
using Terms = Pack<T, kPackTerms>;

template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  Strided(const Matrix& m)
      : data(m.data<T>()), row_stride(m.row_stride), column_stride(m.column_stride) {}

  __device__ T* at(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// Without a gate, the second of each pair is absent.
template <class T>
struct FewRowsWork {
  Strided<T> x, weights[2], biases[2], result, projections[2];
  int rows, depth, width;
};

struct NoGate {};

// A row's lanes read only 64 bytes at once, so ask for what follows too. The L1 cache is kept for
// x.
template <class T>
__device__ __forceinline__ Terms<T> load_weights(const T* address) {
  Terms<T> terms{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(terms.words[0]), "=r"(terms.words[1]), "=r"(terms.words[2]),
                 "=r"(terms.words[3])
               : "l"(address));
#endif
  return terms;
}

// A sum's terms may come in any order, so each lane multiplies the ones that it loaded. `sums` gets
// its feature for two rows of x: from the first weight, then from the second.
template <class T>
__device__ __forceinline__ void multiply(Array<float, 4>& sums, const Terms<T>& first,
                                         const Terms<T>& second, const Terms<T>& x) {
#if __CUDA_ARCH__ >= 800
#define FUSED_OPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(first.words[i]), "r"(second.words[i]), "r"(first.words[i + 1]),  \
        "r"(second.words[i + 1]), "r"(x.words[i]), "r"(x.words[i + 1]))
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (std::is_same_v<T, Half>) {
      FUSED_OPS_MMA("f16");
    } else {
      FUSED_OPS_MMA("bf16");
    }
  }
#undef FUSED_OPS_MMA
#endif
}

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
  constexpr int kSteps = 8 / kWeights;  // Eight loads of weights are in flight in each thread.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int lane_row = lane / kLanesInRow, feature = blockIdx.x * kGroupRows + lane_row;
  Array<Array<float, 4>, kGroups> sums{};

  await_earlier_kernels();
  for (int first = warp * kSteps * kWarpTerms; first < work.depth;
       first += kFewRowsWarps * kSteps * kWarpTerms) {
    const auto load = [&](const Strided<T>& matrix, int row, int rows, int step, auto from) {
      const int term = first + step * kWarpTerms + lane % kLanesInRow * kPackTerms;
      const T* address = matrix.data + row * matrix.row_stride + term;
      return row < rows && term < work.depth ? from(address) : Terms<T>{};
    };
    Terms<T> weights[kSteps][2] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kWeights; ++i) {
      const int step = i % kSteps, k = i / kSteps;
      weights[step][k] = load(work.weights[k], feature, work.width, step, load_weights<T>);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kGroups; ++i) {
      const int step = i / kGroups, group = i % kGroups;
      multiply<T>(
          sums[group], weights[step][0], weights[step][1],
          load(work.x, group * kGroupRows + lane_row, work.rows, step, load_pack<kPackTerms, T>));
    }
  }

  __shared__ float partial_sums[kFewRowsWarps][kGroups][4][kWarpSize];
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) partial_sums[warp][i / 4][i % 4][lane] = sums[i / 4][i % 4];
  __syncthreads();

  // A warp for each of the rows that a lane holds.
  const int group = warp / 2, row = group * kGroupRows + lane % kLanesInRow * 2 + warp % 2;
  if (group >= kGroups || row >= work.rows || feature >= work.width) return;
  Array<float, 2> totals{};
#pragma unroll
  for (int i = 0; i < kFewRowsWarps * kWeights; ++i) {
    totals[i % kWeights] += partial_sums[i / kWeights][group][i % kWeights * 2 + warp % 2][lane];
  }
  finish<T, Activation>(work, row, feature, totals);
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
