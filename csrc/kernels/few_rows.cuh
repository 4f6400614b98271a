// A block's products of a few rows with 8 rows of one or two weights. The weights are read once,
// straight into the tensor cores' registers.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/mma.cuh"

namespace fused_ops::cuda {

constexpr int kFewRowsWarps = 8;  // They share the sums of a block's 8 features.

// The row of x whose totals it gets, with its own row of the weights. That is one of 32.
__device__ __forceinline__ int summed_row() {
  const int warp = threadIdx.x / kWarpSize;
  return warp / 2 * kGroupRows + threadIdx.x % kLanesInRow * 2 + warp % 2;
}

// Takes the starts of the loaded_row(), or null for zeros. Gives the summed_row()'s totals.
template <class T, int kWeights, int kGroups>
__device__ __forceinline__ Array<float, 2> multiply_rows(Array<const T*, kWeights> weight_rows,
                                                         Array<const T*, kGroups> x_rows,
                                                         int depth) {
  constexpr int kSteps = 8 / kWeights;  // Eight loads of weights are in flight in each thread.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  Array<Array<float, 4>, kGroups> sums{};
  for (int first = warp * kSteps * kWarpTerms; first < depth;
       first += kFewRowsWarps * kSteps * kWarpTerms) {
    const auto load = [&](const T* row, int step, auto from) {
      const int term = first + step * kWarpTerms + lane % kLanesInRow * kPackTerms;
      return row && term < depth ? from(row + term) : Terms<T>{};
    };
    Terms<T> weights[kSteps][2] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kWeights; ++i) {
      const int step = i % kSteps, k = i / kSteps;
      weights[step][k] = load(weight_rows[k], step, load_once<T>);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kGroups; ++i) {
      const int step = i / kGroups, group = i % kGroups;
      multiply<T>(sums[group], weights[step][0], weights[step][1],
                  load(x_rows[group], step, [](const T* at) { return load_pack<kPackTerms>(at); }));
    }
  }

  __shared__ float partial_sums[kFewRowsWarps][kGroups][4][kWarpSize];
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) partial_sums[warp][i / 4][i % 4][lane] = sums[i / 4][i % 4];
  __syncthreads();

  // A warp for each of the rows that a lane holds.
  Array<float, 2> totals{};
  if (warp / 2 >= kGroups) return totals;
#pragma unroll
  for (int i = 0; i < kFewRowsWarps * kWeights; ++i) {
    totals[i % kWeights] += partial_sums[i / kWeights][warp / 2][i % kWeights * 2 + warp % 2][lane];
  }
  return totals;
}

}  // namespace fused_ops::cuda
