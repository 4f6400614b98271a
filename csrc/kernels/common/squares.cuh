// Products of 16-bit matrices in shared memory, on the tensor cores from Ampere on. A warp works on
// *squares* of 16 by 16 elements.
#pragma once

#include "kernels/common/mma.cuh"

namespace fused_ops::cuda {

constexpr int kSquareSide = 16;

// The shuffle shows the compiler that all lanes agree, so it adds no code for divergent branches.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

// A lane's 8 elements. Word w has elements 2w and 2w + 1, which are neighbours in a row.
using Square = Array<uint32_t, 4>;

// The same elements as floats.
struct SquareSums {
  Array<float, 4> halves[2] = {};

  __device__ __forceinline__ float& operator[](int e) { return halves[e / 4][e % 4]; }
  __device__ __forceinline__ float operator[](int e) const { return halves[e / 4][e % 4]; }

  static __device__ __forceinline__ int row(int e) { return loaded_row() + e / 2 % 2 * 8; }
  static __device__ __forceinline__ int column(int e) {
    return 2 * lane_in_row() + e % 2 + e / 4 * 8;
  }

  // Calls use(e) for each element.
  template <class Use>
  static __device__ __forceinline__ void for_each(Use use) {
#pragma unroll
    for (int e = 0; e < 8; ++e) use(e);
  }

  template <class T>
  __device__ __forceinline__ Square rounded() const {
    Square square;
#pragma unroll
    for (int w = 0; w < 4; ++w) square[w] = pack_halves<T>((*this)[2 * w], (*this)[2 * w + 1]);
    return square;
  }

  // The rounded square, and what that left over. Their sum has twice the bits.
  template <class T>
  __device__ __forceinline__ Array<Square, 2> in_two_parts() const {
    const Square high = rounded<T>();
    SquareSums rest;
    for_each([&](int e) { rest[e] = (*this)[e] - unpack_half<T>(high[e / 2], e % 2); });
    return {high, rest.rounded<T>()};
  }

  // Adds left * rightᵀ.
  template <class T>
  __device__ __forceinline__ void add_product(const Square& left, const Square& right) {
    mma<T>(halves[0], left, {right[0], right[2]});
    mma<T>(halves[1], left, {right[1], right[3]});
  }
};

template <class T>
__device__ __forceinline__ float element_of(const Square& square, int e) {
  return unpack_half<T>(square[e / 2], e % 2);
}

__device__ __forceinline__ Square transposed(const Square& s) {
  return {transposed(s[0]), transposed(s[2]), transposed(s[1]), transposed(s[3])};
}

// Calls use(i) for i below kCount, unrolled, so that i may index registers.
template <int kCount, class Use>
__device__ __forceinline__ void unrolled(Use use) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) use(i);
}

// A matrix of 16-bit elements, in shared or global memory, as blocks of 8 by 8 that follow each
// other. So a warp writes one word of a square as a whole cache line. The rows of each block are
// shuffled, which puts the packs of one row of the matrix into different banks.
template <int kColumns>
struct Blocked {
  char* data;

  static constexpr int kRowBytes = 2 * kColumns;

  __device__ __forceinline__ char* at(int row, int column) const {
    const int block = column / 8;
    return data + (row / 8 * (kColumns / 8) + block) * 128 + ((row ^ block) & 7) * 16 +
           column % 8 * 2;
  }

  // These count rows and columns in squares. The last two give the transpose of that square.
  // `left` and `right` differ only in the order of their registers, which suits each side of a
  // product.
  __device__ __forceinline__ Square left(int row, int column) const {
    return load<false, false>(row, column);
  }
  __device__ __forceinline__ Square right(int row, int column) const {
    return load<true, false>(row, column);
  }
  __device__ __forceinline__ Square left_transposed(int row, int column) const {
    return load<false, true>(row, column);
  }
  __device__ __forceinline__ Square right_transposed(int row, int column) const {
    return load<true, true>(row, column);
  }

  __device__ __forceinline__ void store(int row, int column, const Square& square) const {
    unrolled<4>([&](int w) {
      char* const line = in_block(row, column, w % 2, w / 2, loaded_row());
      *reinterpret_cast<uint32_t*>(line + 4 * lane_in_row()) = square[w];
    });
  }

 private:
  // A row of one of a square's four blocks. This form lets the compiler find the constant parts.
  __device__ __forceinline__ char* in_block(int row, int column, int down, int across,
                                            int line) const {
    const uint32_t shuffled = (line ^ across ^ (2 * column & 7)) * 16;
    return data + shuffled + ((2 * row + down) * (kColumns / 8) + 2 * column + across) * 128;
  }

  template <bool kIsRight, bool kTransposes>
  __device__ __forceinline__ Square load(int row, int column) const {
    uint32_t w[4] = {};
#if __CUDA_ARCH__ >= 800
    const int first = threadIdx.x / 8 % 2, second = threadIdx.x / 16 % 2;
    constexpr bool kSwaps = kIsRight != kTransposes;
    const uint32_t address = __cvta_generic_to_shared(
        in_block(row, column, kSwaps ? second : first, kSwaps ? first : second, threadIdx.x % 8));
#define FUSED_OPS_LOAD(options)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                              \
               : "r"(address)                                                                \
               : "memory")
    if constexpr (kTransposes) {
      FUSED_OPS_LOAD(".trans");
    } else {
      FUSED_OPS_LOAD("");
    }
#undef FUSED_OPS_LOAD
#endif
    return kIsRight ? Square{w[0], w[2], w[1], w[3]} : Square{w[0], w[1], w[2], w[3]};
  }
};

// Starts to copy a pack from global to shared memory, or without `exists` to fill it with zeros.
__device__ __forceinline__ void start_copy(char* to, const char* from, bool exists = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(exists ? kPackBytes : 0)
      : "memory");
#endif
}

template <int kThreads, int kBytes>
__device__ __forceinline__ void start_copies(char* to, const char* from) {
  constexpr int kStep = kThreads * kPackBytes;
  const int own = threadIdx.x * kPackBytes;
  unrolled<(kBytes + kStep - 1) / kStep>([&](int i) {
    if (kBytes % kStep == 0 || own + i * kStep < kBytes)
      start_copy(to + own + i * kStep, from + own + i * kStep);
  });
}

// The copies that a thread has started since the last call form a group, even if there are none.
__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// After this, the block sees all its copies but those of the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
  __syncthreads();
}

}  // namespace fused_ops::cuda
