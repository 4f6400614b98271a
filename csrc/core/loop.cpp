#include "core/loop.h"

#include <algorithm>
#include <numeric>

namespace fused_ops {
namespace {

// Views line up at their last dimension, and repeat along those that they lack.
int64_t broadcast_stride(const View& view, ShapeRef sizes, size_t dim) {
  const size_t from_end = sizes.size() - dim;
  if (from_end > view.sizes.size()) return 0;
  const size_t own = view.sizes.size() - from_end;
  return view.sizes[own] == sizes[dim] ? view.strides[own] : 0;
}

Axis axis_along(size_t dim, ShapeRef sizes, const Views& views) {
  Axis axis{sizes[dim], {}};
  std::ranges::transform(views, axis.strides.begin(),
                         [&](const View& view) { return broadcast_stride(view, sizes, dim); });
  return axis;
}

// A stable sort that allocates nothing.
template <class Items, class Key>
void insertion_sort(Items& items, Key key) {
  for (size_t i = 1; i < items.size(); ++i) {
    for (size_t j = i; j > 0 && key(items[j]) < key(items[j - 1]); --j) {
      std::swap(items[j], items[j - 1]);
    }
  }
}

bool continues(const Axis& inner, const Axis& outer) {
  return std::ranges::equal(inner.strides, outer.strides,
                            [&](int64_t step, int64_t next) { return step * inner.size == next; });
}

}  // namespace

void simplify(Axes& axes) {
  const auto is_single = [](const Axis& axis) { return axis.size == 1; };
  axes.resize(std::remove_if(axes.begin(), axes.end(), is_single) - axes.begin());
  size_t last = 0;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (continues(axes[last], axes[i])) {
      axes[last].size *= axes[i].size;
    } else {
      axes[++last] = axes[i];
    }
  }
  axes.resize(last + 1, Axis{1, {}});
}

int64_t element_count(ShapeRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

int64_t element_count(const Axes& axes, size_t first) {
  int64_t count = 1;
  for (size_t d = first; d < axes.size(); ++d) count *= axes[d].size;
  return count;
}

Loop make_loop(ShapeRef sizes, const Views& views, int leader) {
  Loop loop;
  std::ranges::transform(views, loop.operands.begin(), &View::buffer);
  for (size_t dim = sizes.size(); dim-- > 0;) loop.axes.push_back(axis_along(dim, sizes, views));
  // As unsigned, stride - 1 sends the axes along which the leader repeats to the outside.
  insertion_sort(loop.axes, [&](const Axis& axis) { return uint64_t(axis.strides[leader] - 1); });
  simplify(loop.axes);
  return loop;
}

Loop make_rows(ShapeRef sizes, const Views& views, int leader) {
  Shape first_column(sizes.begin(), sizes.end());
  first_column.back() = 1;
  Loop rows = make_loop(first_column, views, leader);
  Axis row{sizes.back(), {}};
  std::ranges::transform(views, row.strides.begin(), [](const View& view) {
    return view.sizes.empty() || view.sizes.back() == 1 ? 0 : view.strides.back();
  });
  rows.axes.insert(0, row);
  return rows;
}

Loop make_grouped_rows(ShapeRef sizes, ShapeRef groups, const Views& views) {
  Loop rows = make_rows(sizes, views, /*leader=*/0);
  Axes axes;
  for (const bool is_within_group : {true, false}) {
    for (size_t dim = sizes.size() - 1; dim-- > 0;) {
      if ((groups[dim] == 1) != is_within_group) continue;
      axes.push_back(axis_along(dim, sizes, views));
    }
  }
  simplify(axes);
  axes.insert(0, rows.axes[0]);
  rows.axes = axes;
  return rows;
}

Loop slice(Loop loop, size_t axis, int64_t begin, int64_t end) {
  for (int k = 0; k < kMaxOperands; ++k) {
    Buffer& operand = loop.operands[k];
    operand.data += begin * loop.axes[axis].strides[k] * operand.element_size;
  }
  loop.axes[axis].size = end - begin;
  if (end - begin == 1 && loop.axes.size() > 1) loop.axes.erase(axis);
  return loop;
}

bool is_broadcast(const View& view, ShapeRef sizes) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && broadcast_stride(view, sizes, dim) == 0) return true;
  }
  return false;
}

Shape dense_strides(ShapeRef sizes, std::initializer_list<View> views) {
  Shape inner_first(sizes.size());
  std::iota(std::reverse_iterator(inner_first.end()), std::reverse_iterator(inner_first.begin()),
            0);
  for (const View& view : views) {
    if (view.sizes.size() != sizes.size() || is_broadcast(view, sizes)) continue;
    insertion_sort(inner_first, [&](int64_t dim) { return view.strides[dim]; });
    break;
  }
  Shape strides(sizes.size());
  int64_t step = 1;
  for (int64_t dim : inner_first) {
    strides[dim] = step;
    if (__builtin_mul_overflow(step, std::max<int64_t>(sizes[dim], 1), &step)) {
      throw std::invalid_argument("fused_ops: the result would have 2^63 elements or more");
    }
  }
  return strides;
}

}  // namespace fused_ops
