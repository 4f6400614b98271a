// What the experts' products share: their weights, and the two ways to pack gate and value.
#pragma once

#include "api/experts.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"

namespace fused_ops::hopper {

// The weights of F.linear, [outputs, inputs] for each expert. If they are stored transposed, the
// sum runs down their rows.
template <bool kDepthIsRows>
struct ExpertWeights {
  CUtensorMap map;

  static ExpertWeights of(const Stack& weight) {
    return {make_tensor_map(weight.as_stored(), kBoxColumns)};
  }

  __device__ __forceinline__ Box box(int expert, int output, int input) const {
    return kDepthIsRows ? Box{map, input, output, expert} : Box{map, output, input, expert};
  }
};

// Calls visit<T, kIsColumnMajor>().
template <class Visitor>
void visit_weight(const Stack& weight, Visitor&& visit) {
  visit_dtype(Types<Half, BFloat16>{}, weight.first.buffer.dtype, [&]<class T>() {
    weight.is_column_major() ? visit.template operator()<T, true>()
                             : visit.template operator()<T, false>();
  });
}

// 64 columns of the product come from two boxes of a packed matrix: one of the gate and one of the
// value, or two in which those alternate.
struct Packing {
  bool is_interleaved;

  // The matrices that the two boxes are in.
  static Array<Matrix, 2> sources(const Matrix& packed, GatePart part) {
    if (part == GatePart::kEven) return {packed, packed};
    const auto [gate, value] = split_columns(packed, part);
    return {gate, value};
  }

  static Array<RaggedMap, 2> maps(const Matrix& sorted, GatePart part) {
    const Array<Matrix, 2> both = sources(sorted, part);
    return {RaggedMap::of(both[0], kFragmentRows), RaggedMap::of(both[1], kFragmentRows)};
  }

  __device__ __forceinline__ int column(int product_column, int box) const {
    return is_interleaved ? 2 * product_column + box * kBoxColumns : product_column;
  }
};

}  // namespace fused_ops::hopper
