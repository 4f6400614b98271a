// One thread's part of a row, which it holds in registers from the reductions to the results.
#pragma once

#include "core/indexer.h"
#include "core/map_plan.h"
#include "kernels/common/floats.cuh"

namespace fused_ops::cuda {

constexpr int kMostReduced = 4;  // Values in one reduction.

template <class R, int kOperands>
struct RowWork {
  Floats<R> operands[kOperands];
  int64_t column_strides[kOperands];
  Indexer<uint64_t, kOperands> starts;
  int64_t rows;
  int columns;

  // Where blocks share a row, launch number `pass` ends by storing its reduction of that number.
  int segments, pass;
  Array<R, kMostReduced>* partials;  // By reduction, row and segment.

  int64_t rows_in_group;  // These two are for an operation that sums by group.
  uint32_t blocks_in_group;
};

struct Add {
  template <class R, int N>
  __device__ __forceinline__ Array<R, N> operator()(Array<R, N> a, const Array<R, N>& b) const {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] += b[i];
    return a;
  }
};

// Among the lanes of a warp whose numbers differ in the bits from `first` to below `end`.
template <class R, int N, class Combine>
__device__ __forceinline__ Array<R, N> combine_lanes(Array<R, N> values, int first, int end,
                                                     Combine combine) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) {
    Array<R, N> others;
#pragma unroll
    for (int i = 0; i < N; ++i) others[i] = __shfl_xor_sync(~0u, values[i], bit);
    values = combine(values, others);
  }
  return values;
}

// Makes the compiler unpack 16-bit values again, where keeping them as floats would not fit.
template <class T, int kWidth, int kPacks>
__device__ __forceinline__ void forget_values(Array<Pack<T, kWidth>, kPacks>& held) {
  if constexpr (kIs16BitFloat<T>) {
#pragma unroll
    for (int i = 0; i < kPacks * kWidth / 2; ++i) {
      asm volatile("" : "+r"(held[i / (kWidth / 2)].words[i % (kWidth / 2)]));
    }
  }
}

// Threads along x share a row. Packs beyond its end hold zeros, so that the maths needs no branch.
// With packs of one element, tensors may have any dtype and stride, and are held as R.
//
// With kHasEdges, rows need only be misaligned alike in all tensors. Packs then start at the first
// aligned element, and what they leave out at both ends goes through for_each_edge().
template <class R, int kOperands, int kWidth, int kPacks, bool kHasEdges = false>
class Row {
 public:
  using Work = RowWork<R, kOperands>;

  template <class T>
  using Held = Array<Pack<T, kWidth>, kPacks>;

  // `turn` counts the block's reductions so far.
  __device__ __forceinline__ Row(const Work& work, int64_t index, int turn = 0)
      : work_(work), index_(index), starts_(work.starts.locate(index)), first_turn_(turn) {
    if constexpr (kHasEdges) {
      const auto first = reinterpret_cast<uintptr_t>(work.operands[0].data) / (kPackBytes / kWidth);
      skipped_ = min(int(-(first + starts_[0]) % kWidth), work.columns);
    }
  }

  __device__ __forceinline__ bool exists() const { return index_ < work_.rows; }
  __device__ __forceinline__ bool has(int operand) const { return work_.operands[operand].data; }
  __device__ __forceinline__ bool spans(int pack) const { return column(pack) < packed_columns(); }

  // The columns before the first pack, which column() does not count.
  __device__ __forceinline__ int skipped() const { return kHasEdges ? skipped_ : 0; }

  // Calls use(column), in one thread for each.
  template <class Use>
  __device__ __forceinline__ void for_each_edge(Use use) const {
    if (!kHasEdges || blockIdx.y > 0 || !exists()) return;
    FUSED_OPS_NO_UNROLL
    for (int i = threadIdx.x; i < work_.columns - packed_columns(); i += blockDim.x) {
      use(i < skipped() ? i : i + packed_columns());
    }
  }

  static __device__ __forceinline__ int column(int pack, int lane = threadIdx.x) {
    return ((blockIdx.y * kPacks + pack) * blockDim.x + lane) * kWidth;
  }

  template <class T>
  __device__ __forceinline__ Held<T> load(int operand) const {
    return load<T>(work_.operands[operand], starts_[operand], stride(operand), exists());
  }

  // An operand that may be missing. Then all its values are `absent`.
  template <class T>
  __device__ __forceinline__ Held<T> load_or(int operand, R absent) const {
    const Floats<R>& memory = work_.operands[operand];
    return load<T>(memory, starts_[operand], stride(operand), exists() && memory.data, absent);
  }

  // The offset of the row's first element.
  __device__ __forceinline__ int64_t start(int operand) const { return starts_[operand]; }

  // One that another thread may hold.
  __device__ __forceinline__ R element(int operand, int64_t column) const {
    R value;
    work_.operands[operand].visit([&](auto* elements) {
      value = load_pack<1>(elements + start(operand) + column * stride(operand)).get(0);
    });
    return value;
  }

  __device__ __forceinline__ void set_element(int operand, int64_t column, R value) const {
    work_.operands[operand].visit([&](auto* elements) {
      store_pack<1>(elements + start(operand) + column * stride(operand),
                    [&](int) { return value; });
    });
  }

  // A dense vector that all rows share. If there is none, all its values are `absent`.
  template <class T>
  __device__ __forceinline__ Held<T> load(const Floats<R>& vector, R absent) const {
    return load<T>(vector, 0, 1, vector.data, absent);
  }

  // Rounds make(pack, i) as the output stores it.
  template <class T, class Make>
  __device__ __forceinline__ Held<T> rounded(int operand, Make make) const {
    Held<T> held;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      held[p].fill([&](int i) {
        const R value = make(p, i);
        return kWidth == 1 ? work_.operands[operand].rounded(value) : value;
      });
    }
    return held;
  }

  // Does nothing for an output that nobody needs.
  template <class T>
  __device__ __forceinline__ void store(int operand, const Held<T>& held) const {
    const bool is_wanted = exists() && work_.operands[operand].data;
    const auto put = [&]<class U>(int p, U* address) {
      if constexpr (kWidth == 1) {
        store_pack<1>(address, [&](int) { return held[p].get(0); });
      } else {
        store_pack(address, held[p]);
      }
    };
    for_each_address<T>(work_.operands[operand], starts_[operand], stride(operand), is_wanted, put);
  }

  // Combines the threads' values over the row, to the same bits in each. Every thread must call it.
  // False if this launch can go no further with the row.
  template <int N, class Combine = Add>
  __device__ __forceinline__ bool reduce(Array<R, N>& values, Combine combine = {},
                                         const Array<R, N>& neutral = {}) {
    static_assert(N <= kMostReduced);
    const int segments = work_.segments, number = reductions_++;
    const auto partial = [&](int segment) -> Array<R, N>& {
      const int64_t index = (number * work_.rows + index_) * segments + segment;
      return reinterpret_cast<Array<R, N>&>(work_.partials[index]);
    };
    if (number < work_.pass) {
      values = neutral;
      FUSED_OPS_NO_UNROLL
      for (int s = threadIdx.x; s < segments; s += blockDim.x) values = combine(values, partial(s));
    }
    values = in_block(values, combine, neutral, first_turn_ + number);
    if (segments == 1 || number < work_.pass) return true;
    if (threadIdx.x == 0) partial(blockIdx.y) = values;
    return false;
  }

  // Whether it holds for this row, or for any that must reduce together with it.
  __device__ __forceinline__ bool any(bool condition) const {
    if (gridDim.y > 1) return true;  // Each launch counts on its reduction.
    if (blockDim.x <= kWarpSize) return __any_sync(~0u, condition);
    return blockDim.y == 1 ? condition : __syncthreads_or(condition);
  }

  __device__ __forceinline__ int next_turn() const { return first_turn_ + reductions_; }

 private:
  __device__ __forceinline__ int packed_columns() const {
    return kHasEdges ? (work_.columns - skipped_) & -kWidth : work_.columns;
  }

  __device__ __forceinline__ int64_t stride(int operand) const {
    return kWidth == 1 ? work_.column_strides[operand] : 1;
  }

  // Calls use(pack, address) for the packs that the row spans.
  template <class T, class Use>
  __device__ __forceinline__ void for_each_address(const Floats<R>& memory, int64_t start,
                                                   int64_t stride, bool is_wanted, Use use) const {
    const auto visit = [&]<class U>(U* elements) {
      U* const first = elements + (start + (skipped() + column(0)) * stride);
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (is_wanted && spans(p)) use(p, first + p * kWidth * blockDim.x * stride);
      }
    };
    if constexpr (kWidth == 1) {
      memory.visit(visit);
    } else {
      visit(reinterpret_cast<T*>(memory.data));
    }
  }

  template <class T>
  __device__ __forceinline__ Held<T> load(const Floats<R>& memory, int64_t start, int64_t stride,
                                          bool is_wanted, R absent = 0) const {
    Held<T> held;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) held[p].fill([&](int) { return absent; });
    for_each_address<T>(memory, start, stride, is_wanted, [&]<class U>(int p, U* address) {
      if constexpr (kWidth == 1) {
        held[p] = {load_pack<1>(address).get(0)};
      } else {
        held[p] = load_pack<kWidth>(address);
      }
    });
    return held;
  }

  template <int N, class Combine>
  static __device__ __forceinline__ Array<R, N> in_block(Array<R, N> values, Combine combine,
                                                         const Array<R, N>& neutral, int turn) {
    if (blockDim.x < kWarpSize) return combine_lanes(values, 1, blockDim.x, combine);
    values = combine_lanes(values, 1, kWarpSize, combine);
    if (blockDim.x == kWarpSize) return values;

    // Reductions take the two buffers in turns, so that one barrier is enough.
    __shared__ Array<R, N> of_warps[2][kWarpSize];
    const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    Array<R, N>* const own = of_warps[turn % 2] + threadIdx.y * warps;
    if (lane == 0) own[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    const int warp = lane & ((1 << (kWarpSize - __clz(warps - 1))) - 1);
    return combine_lanes(warp < warps ? own[warp] : neutral, 1, warps, combine);
  }

  const Work& work_;
  int64_t index_;
  Array<uint64_t, kOperands> starts_;
  int first_turn_, reductions_ = 0, skipped_ = 0;
};

}  // namespace fused_ops::cuda
