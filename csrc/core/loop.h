// A Loop says which elements of several tensors belong together, in as few axes as possible.
// It is all that a kernel knows about shapes and strides.
#pragma once

#include <array>
#include <initializer_list>
#include <span>

#include "core/small_vector.h"
#include "core/types.h"

namespace fused_ops {

constexpr int kMaxOperands = 8;

using Shape = SmallVector<int64_t, 6>;
using ShapeRef = std::span<const int64_t>;
using Offsets = std::array<int64_t, kMaxOperands>;

struct Buffer {
  char* data = nullptr;  // Null for an output that nobody needs.
  DType dtype = DType::kOther;
  int element_size = 0;
  bool uniform = false;  // The kernel takes one element of it for a whole pack.
};

// A tensor without its owner. Strides count elements.
struct View {
  Buffer buffer;
  ShapeRef sizes;
  ShapeRef strides;

  View advanced(int64_t elements) const {
    View view = *this;
    if (buffer.data) view.buffer.data += elements * buffer.element_size;
    return view;
  }
};

struct Axis {
  int64_t size;
  Offsets strides;
};

using Axes = SmallVector<Axis, 4>;  // Innermost first.

struct Loop {
  std::array<Buffer, kMaxOperands> operands;  // Inputs, then outputs.
  Axes axes;                                  // At least one.
};

// A list in braces, with an item for each operand of a Loop. A longer one does not compile.
template <class T>
struct OperandList {
  std::array<T, kMaxOperands> items;
  int size;

  template <class... Items>
    requires(sizeof...(Items) <= kMaxOperands)
  OperandList(const Items&... given) : items{given...}, size(sizeof...(Items)) {}

  const T* begin() const { return items.data(); }
  const T* end() const { return items.data() + size; }
};

using Views = OperandList<View>;

int64_t element_count(ShapeRef sizes);
int64_t element_count(const Axes& axes, size_t first = 0);

// Broadcasts the views to `sizes`, and walks the memory of view number `leader` in order.
Loop make_loop(ShapeRef sizes, const Views& views, int leader);

// The same for work on rows: the first axis is the last dimension, whatever its strides, and at
// least one more follows. A view's last size may differ from that in `sizes`.
Loop make_rows(ShapeRef sizes, const Views& views, int leader);

// The same, with the rows in groups that follow each other. `groups` is `sizes`, but for a 1 in
// each dimension along which the rows of one group lie. The groups are in a contiguous tensor's
// order.
Loop make_grouped_rows(ShapeRef sizes, ShapeRef groups, const Views& views);

inline int64_t row_count(const Loop& rows) { return element_count(rows.axes, /*first=*/1); }

// Drops axes of size 1, and merges those that continue each other.
void simplify(Axes& axes);

// The part of a loop in which `axis` runs over [begin, end).
Loop slice(Loop loop, size_t axis, int64_t begin, int64_t end);

// Whether a view repeats elements when it is broadcast to `sizes`.
bool is_broadcast(const View& view, ShapeRef sizes);

// Strides of a new dense tensor whose dimensions lie in memory as those of the first view that is
// not broadcast. _dispatch/layout.py applies the same rule to fake tensors.
Shape dense_strides(ShapeRef sizes, std::initializer_list<View> views);

}  // namespace fused_ops
