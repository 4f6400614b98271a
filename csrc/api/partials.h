// The last step of a sum that several blocks or tasks have shared.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

// Operands: partial sums, in the type of the arithmetic -> their totals times `scale`.
void add_partials(Cpu, const Loop& loop, double scale);
void add_partials(Gpu, const Loop& loop, double scale);

// Adds the rows of a dense matrix into a dense vector.
template <class Backend, class R>
void add_partial_rows(Backend backend, R* partials, int64_t rows, int64_t columns, Buffer totals) {
  Loop loop{{Buffer{reinterpret_cast<char*>(partials), kDTypeOf<R>, sizeof(R)}, totals},
            {{columns, {1, 1}}, {rows, {columns, 0}}}};
  simplify(loop.axes);
  add_partials(backend, loop, 1);
}

// Where the sums down the columns of a loop from make_grouped_rows go.
template <int kCount>
struct GroupTotals {
  ShapeRef groups;
  View totals[kCount];  // Each broadcasts to `groups`, or is absent.

  int64_t group_count() const { return element_count(groups.first(groups.size() - 1)); }

  // `partials` has that many dense rows for each group.
  template <class Backend, class R>
  void add(Backend backend, int k, R* partials, int64_t rows) const {
    Shape sizes(groups.begin(), groups.end()), strides = dense_strides(groups, {});
    for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) strides[dim] *= rows;
    sizes.insert(0, rows), strides.insert(0, groups.back());
    const View all{{reinterpret_cast<char*>(partials), kDTypeOf<R>, sizeof(R)}, sizes, strides};
    add_partials(backend, make_loop(sizes, {all, totals[k]}, /*leader=*/0), 1);
  }
};

}  // namespace fused_ops
