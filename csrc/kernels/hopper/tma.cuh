// TMA, the engine that copies boxes of a matrix between global and shared memory.
//
// Every box is 64 elements (128 bytes) wide. Beyond the matrix's edges, loads give zeros and stores
// do nothing, so no other code deals with ragged shapes.
#pragma once

#include <cuda.h>

#include "core/matrix.h"
#include "core/routing.h"
#include "kernels/hopper/sync.cuh"

namespace fused_ops::hopper {

constexpr int kBoxColumns = 64, kBoxRowBytes = 128;

// Describes matrices of 16-bit elements to TMA. An absent one gives a map that must not be used.
CUtensorMap make_tensor_map(const Stack& stack, int box_rows);

inline CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows) {
  return make_tensor_map(Stack{matrix, 1, 0}, box_rows);
}

// Where the 16-byte `chunk` of a box's row lies. The swizzle spreads each column over all banks.
__device__ __forceinline__ SharedAddress swizzled(SharedAddress box, int row, int chunk) {
  return box + row * kBoxRowBytes + (chunk ^ (row % 8)) * 16;
}

// A box in global memory, by its first element. The map must be a __grid_constant__ parameter.
struct Box {
  const CUtensorMap& map;
  int row, column, layer = 0;

  __device__ __forceinline__ void load(SharedAddress to, Barrier landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(landed.address)
        : "memory");
  }

  // One read that fills the same place, and signals the same barrier, in each block of the cluster.
  template <int kBlocks>
  __device__ __forceinline__ void multicast(SharedAddress to, Barrier landed) const {
    if constexpr (kBlocks == 1) return load(to, landed);
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(landed.address),
        "h"(uint16_t((1 << kBlocks) - 1))
        : "memory");
  }

  __device__ __forceinline__ void store(SharedAddress from) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(column), "r"(row), "r"(layer), "r"(from)
        : "memory");
  }
};

// Sorted rows, whose boxes end where their expert does. TMA cuts a box off only at its matrix's
// edge. So each layer is a window of kSpareRows rows, one row below the last, and a box takes the
// window that ends with its rows.
//
// So the windows overlap: the layers' stride equals the rows'. The manual of cuTensorMapEncodeTiled
// requires only that a stride is a multiple of 16 bytes and below 2^40. Its example builds each
// stride from the dimension before, but it says nothing of overlap either way. We rely on TMA
// finding an address as the sum of each index times its stride, and testing each index against its
// own size alone. A box lies in one layer, so no copy touches an element twice. A driver that
// refused such a map would make make_tensor_map throw, and the experts' tests compare every row.
struct RaggedMap {
  CUtensorMap windows;

  static RaggedMap of(const Matrix& sorted, int box_rows) {
    const Matrix spare_rows = sorted.slice_rows(-kSpareRows, kSpareRows);
    return {make_tensor_map(Stack{spare_rows, sorted.rows + 1, sorted.row_stride}, box_rows)};
  }

  __device__ __forceinline__ Box box(int row, int end, int column) const {
    const int rows = min(max(end - row, 0), kSpareRows);
    return {windows, kSpareRows - rows, column, row + rows};
  }
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Waits until all but this thread's last kPending stores have read their shared memory.
template <int kPending>
__device__ __forceinline__ void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace fused_ops::hopper
