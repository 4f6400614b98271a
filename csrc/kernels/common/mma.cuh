// The tensor cores from Ampere on, fed straight from global memory.
//
// Four lanes share a row of a matrix, so a warp holds 8 rows at once. A word is two elements.
#pragma once

#include "core/map_plan.h"
#include "core/matrix.h"
#include "kernels/common/pack.cuh"

namespace fused_ops::cuda {

constexpr int kGroupRows = 8, kLanesInRow = kWarpSize / kGroupRows;
constexpr int kPackTerms = kPackBytes / 2, kWarpTerms = kLanesInRow * kPackTerms;

template <class T>
using Terms = Pack<T, kPackTerms>;

// The row of a group that this thread loads from, and its place among that row's lanes.
__device__ __forceinline__ int loaded_row() { return threadIdx.x % kWarpSize / kLanesInRow; }
__device__ __forceinline__ int lane_in_row() { return threadIdx.x % kLanesInRow; }

// For what is read only once, and so should stay out of the L1 cache. A row's lanes read only 64
// bytes at once, so this asks for what follows too.
template <class T>
__device__ __forceinline__ Terms<T> load_once(const T* address) {
  Terms<T> terms{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(terms.words[0]), "=r"(terms.words[1]), "=r"(terms.words[2]),
                 "=r"(terms.words[3])
               : "l"(address));
#endif
  return terms;
}

// Adds the products of 16 rows of `left` with 8 rows of `right`, over 16 terms. `left` has a word
// of each of its two groups of rows, and then another of each. In `sums`, each of those groups has
// its products with rows 2 * lane_in_row() and the next of `right`.
template <class T>
__device__ __forceinline__ void mma(Array<float, 4>& sums, const Array<uint32_t, 4>& left,
                                    const Array<uint32_t, 2>& right) {
#if __CUDA_ARCH__ >= 800
#define FUSED_OPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, Half>) {
    FUSED_OPS_MMA("f16");
  } else {
    FUSED_OPS_MMA("bf16");
  }
#undef FUSED_OPS_MMA
#endif
}

// The same over 32 terms. They may come in any order, so each lane multiplies those that it loaded.
template <class T>
__device__ __forceinline__ void multiply(Array<float, 4>& sums, const Terms<T>& first,
                                         const Terms<T>& second, const Terms<T>& right) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma<T>(sums, {first.words[i], second.words[i], first.words[i + 1], second.words[i + 1]},
           {right.words[i], right.words[i + 1]});
  }
}

// Transposes the 8 by 8 matrix of which each lane has one word.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
#if __CUDA_ARCH__ >= 800
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
#endif
  return word;
}

// Where each lane has loaded kWords neighbouring words of its row, one `word` of each lane makes an
// 8 by 8 matrix. This gives the column that becomes the loaded_row() when that is transposed.
template <int kWords>
__device__ __forceinline__ int transposed_column(int word) {
  return loaded_row() / 2 * 2 * kWords + 2 * word + loaded_row() % 2;
}

template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  Strided() = default;
  Strided(const Matrix& m)
      : data(m.data<T>()), row_stride(m.row_stride), column_stride(m.column_stride) {}

  __device__ T* at(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }
};

}  // namespace fused_ops::cuda
