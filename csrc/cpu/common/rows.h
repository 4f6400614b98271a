// Moves whole rows to and from plain arrays, for work that needs all of a row at once.
#pragma once

#include <algorithm>
#include <memory>

#include "api/parallel.h"
#include "cpu/common/blocks.h"
#include "cpu/common/simd.h"

namespace fused_ops::cpu {

// These move `count` elements of a tensor, from `start` on, and convert them.
template <class R>
void gather(const Buffer& buffer, int64_t start, int64_t stride, int count, R* to);
template <class R>
void scatter(const R* from, int count, const Buffer& buffer, int64_t start, int64_t stride);

// Calls each(i) for i below `size`, in vector code. No two of its arrays may overlap in part.
template <class Each>
void for_each_column(int64_t size, Each each) {
  vectorised([=] {
    const Each own = each;
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) own(i);
  });
}

// One thread's way through a loop from make_rows.
template <class R>
class Row {
 public:
  explicit Row(const Loop& rows);

  void move_to(int64_t index);

  // An operand's first `count` values: in the tensor itself where possible, else in its scratch.
  const R* read(int operand, int count);
  const R* read(int operand) { return read(operand, size_); }

  // Where to put an output's values, before calling write().
  R* destination(int operand);
  void write(int operand);

  int size() const { return size_; }
  int64_t start(int operand) const { return start_[operand]; }

 private:
  R* in_place(int operand) const;
  R* scratch(int operand) { return scratch_.get() + int64_t{operand} * padded(size_); }

  const Loop& rows_;
  int size_;
  Offsets start_;
  std::unique_ptr<R[]> scratch_;
};

// A dense vector's values plus `offset`. An absent one counts as zeros.
template <class R>
std::unique_ptr<R[]> read_vector(const Buffer& vector, int size, R offset);

// Calls body(begin, end) on several threads, for ranges of rows.
template <class Body>
void share_rows(const Loop& rows, const Body& body) {
  parallel_for(row_count(rows), ceil_div(kGrain, rows.axes[0].size), body);
}

// The sums of terms(i), an Array, for i below `count`. Long chains of additions are in float64.
// Python's builds have -fwrapv, under which only 64-bit indices vectorise well.
template <class Terms>
auto sum_along_row(int64_t count, Terms terms) {
  using Sums = decltype(terms(0));
  using R = std::remove_reference_t<decltype(Sums{}[0])>;
  constexpr int kSums = sizeof(Sums) / sizeof(R), kChain = 16 * kLanes;
  double totals[kSums][kLanes] = {};
  for (int64_t first = 0; first < count; first += kChain) {
    R lanes[kSums][kLanes] = {};
    const auto add = [&](int64_t i, int64_t size) {
#pragma GCC unroll 1  // Unrolled first, it would be vectorised along the wrong loop.
      for (int64_t lane = 0; lane < size; ++lane) {
        const Sums each = terms(i + lane);
        for (int k = 0; k < kSums; ++k) lanes[k][lane] += each[k];
      }
    };
    const int64_t end = std::min(first + kChain, count);
    int64_t i = first;
    for (; i + kLanes <= end; i += kLanes) add(i, kLanes);
    if (i < end) add(i, end - i);
    for (int k = 0; k < kSums; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) totals[k][lane] += lanes[k][lane];
    }
  }
  Sums sums;
  for (int k = 0; k < kSums; ++k) {
#pragma GCC unroll 4
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) totals[k][lane] += totals[k][lane + half];
    }
    sums[k] = totals[k][0];
  }
  return sums;
}

}  // namespace fused_ops::cpu
