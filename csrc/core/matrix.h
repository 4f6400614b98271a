// A two-dimensional view, which is all that the linear operators' kernels know about a tensor.
#pragma once

#include "core/loop.h"

namespace fused_ops {

struct Matrix {
  Buffer buffer;  // Its data is null for an absent bias, and for an output that nobody needs.
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0, column_stride = 1;  // In elements.

  explicit operator bool() const { return buffer.data; }

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(buffer.data);
  }

  Matrix transposed() const { return {buffer, columns, rows, column_stride, row_stride}; }

  bool is_column_major() const { return row_stride == 1 && column_stride != 1; }
  Matrix as_stored() const { return is_column_major() ? transposed() : *this; }

  Matrix slice_rows(int64_t first, int64_t count, int64_t step = 1) const {
    Matrix part{buffer, count, columns, row_stride * step, column_stride};
    if (buffer.data) part.buffer.data += first * row_stride * buffer.element_size;
    return part;
  }

  Matrix slice_columns(int64_t first, int64_t count, int64_t step = 1) const {
    return transposed().slice_rows(first, count, step).transposed();
  }

  // Whether its rows consist of whole, aligned packs of `width` elements.
  bool packs_into(int width) const {
    if (!buffer.data || width == 1) return true;
    return column_stride == 1 && columns % width == 0 && row_stride % width == 0 &&
           reinterpret_cast<uintptr_t>(buffer.data) % (width * buffer.element_size) == 0;
  }
};

// A matrix for the gate and its twin for the value. Both are present, or neither, except in a bias.
struct GateAndValue {
  Matrix gate, value;
};

// Which part of a packed dimension is the gate.
enum class GatePart { kSecond, kFirst, kEven };

inline GateAndValue split_rows(const Matrix& packed, GatePart part) {
  const int64_t half = packed.rows / 2;
  if (part == GatePart::kEven)
    return {packed.slice_rows(0, half, 2), packed.slice_rows(1, half, 2)};
  const Matrix first = packed.slice_rows(0, half), second = packed.slice_rows(half, half);
  return part == GatePart::kFirst ? GateAndValue{first, second} : GateAndValue{second, first};
}

inline GateAndValue split_columns(const Matrix& packed, GatePart part) {
  const GateAndValue halves = split_rows(packed.transposed(), part);
  return {halves.gate.transposed(), halves.value.transposed()};
}

// Matrices of one shape, such as the experts' weights.
struct Stack {
  Matrix first;
  int64_t layers, layer_stride;

  Stack transposed() const { return {first.transposed(), layers, layer_stride}; }
  bool is_column_major() const { return first.is_column_major(); }
  Stack as_stored() const { return is_column_major() ? transposed() : *this; }
};

// Walks matrices of one shape along their rows.
inline Loop loop_over(const OperandList<Matrix>& matrices) {
  Loop loop{{}, {{matrices.begin()->columns, {}}, {matrices.begin()->rows, {}}}};
  for (int k = 0; const Matrix& matrix : matrices) {
    loop.operands[k] = matrix.buffer;
    loop.axes[0].strides[k] = matrix.column_stride;
    loop.axes[1].strides[k++] = matrix.row_stride;
  }
  simplify(loop.axes);
  return loop;
}

}  // namespace fused_ops
