// Moves whole rows to and from plain arrays, for work that needs all of a row at once.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "api/parallel.h"
#include "cpu/common/blocks.h"
#include "cpu/common/simd.h"

namespace fused_ops::cpu {

constexpr std::align_val_t kCacheLine{64};

struct DeleteAligned {
  void operator()(void* data) const { ::operator delete(data, kCacheLine); }
};

// An array that starts at a cache line. Else each of AVX-512's loads and stores would touch two.
template <class R>
using Aligned = std::unique_ptr<R[], DeleteAligned>;

template <class R>
Aligned<R> aligned_array(int64_t count) {
  return Aligned<R>(static_cast<R*>(::operator new(count * sizeof(R), kCacheLine)));
}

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

// One thread's way through a loop from make_rows. A narrow row takes only nanoseconds, so all of
// this is inline, and the step to the next row needs no division.
template <class R>
class Row {
 public:
  explicit Row(const Loop& rows)
      : rows_(rows),
        size_(rows.axes[0].size),
        scratch_(aligned_array<R>(int64_t{kMaxOperands} * padded(size_))) {
    for (int k = 0; k < kMaxOperands; ++k) {
      const bool is_plain = rows.operands[k].element_size == sizeof(R) && stride(k) == 1;
      plain_[k] = is_plain ? reinterpret_cast<R*>(rows.operands[k].data) : nullptr;
    }
  }

  void move_to(int64_t index) {
    const bool is_next = index == ++index_ && index < end_of_run_;
    if (is_next) {
      for (int k = 0; k < kMaxOperands; ++k) start_[k] += rows_.axes[1].strides[k];
      return;
    }
    const int64_t run = rows_.axes.size() > 1 ? rows_.axes[1].size : 1;
    index_ = index, end_of_run_ = (index / run + 1) * run, start_ = {};
    for (const Axis& axis : std::span(rows_.axes).subspan(1)) {
      for (int k = 0; k < kMaxOperands; ++k) start_[k] += index % axis.size * axis.strides[k];
      index /= axis.size;
    }
  }

  // An operand's first `count` values: in the tensor itself where possible, else in its scratch.
  const R* read(int operand, int count) {
    if (plain_[operand]) return plain_[operand] + start_[operand];
    gather(rows_.operands[operand], start_[operand], stride(operand), count, scratch(operand));
    return scratch(operand);
  }
  const R* read(int operand) { return read(operand, size_); }

  // Where to put an output's values, before calling write().
  R* destination(int operand) {
    return plain_[operand] ? plain_[operand] + start_[operand] : scratch(operand);
  }

  void write(int operand) {
    if (plain_[operand] || !rows_.operands[operand].data) return;
    scatter(scratch(operand), size_, rows_.operands[operand], start_[operand], stride(operand));
  }

  int size() const { return size_; }
  int64_t start(int operand) const { return start_[operand]; }

 private:
  int64_t stride(int operand) const { return rows_.axes[0].strides[operand]; }
  R* scratch(int operand) { return scratch_.get() + int64_t{operand} * padded(size_); }

  const Loop& rows_;
  int size_;
  int64_t index_ = 0, end_of_run_ = 0;  // A run is the rows along the loop's second axis.
  Offsets start_{};
  R* plain_[kMaxOperands];  // The operands that need no copy. The others are null.
  Aligned<R> scratch_;
};

// A dense vector's values plus `offset`: in the tensor itself where possible, else in a copy. An
// absent one counts as zeros.
template <class R>
class VectorValues {
 public:
  VectorValues(const Buffer& vector, int size, R offset);

  const R* get() const { return values_; }

 private:
  Aligned<R> copy_;
  const R* values_;
};

// Calls body(begin, end) on several threads, for ranges of rows.
template <class Body>
void share_rows(const Loop& rows, const Body& body) {
  // PyTorch wakes either all of its threads or none, so once it pays to wake them, all get rows.
  const int64_t count = row_count(rows);
  parallel_for(count, count * rows.axes[0].size > kGrain ? 1 : kGrain, body);
}

// kLanes running sums. As a plain array, GCC would pass them through memory one by one, which
// takes longer than all the rest of a narrow row.
template <class R>
class LaneSums {
 public:
  void add(const R (&terms)[kLanes]) {
    for (int part = 0; part < kParts; ++part) {
      Vector own;
      memcpy(&own, terms + part * kWidth, sizeof(own));
      parts_[part] += own;
    }
  }

  R total() const {
    Vector all = parts_[0];
    for (int part = 1; part < kParts; ++part) all += parts_[part];
    typedef R Half __attribute__((vector_size(16)));
    Half halves[2];
    memcpy(halves, &all, sizeof(all));
    const Half half = halves[0] + halves[1];
    if constexpr (kWidth == 8) return (half[0] + half[2]) + (half[1] + half[3]);
    return half[0] + half[1];
  }

 private:
  typedef R Vector __attribute__((vector_size(32)));
  static constexpr int kWidth = sizeof(Vector) / sizeof(R), kParts = kLanes / kWidth;
  Vector parts_[kParts] = {};
};

// The sums of terms(i), an Array, for i below `count`. Long chains of additions are in float64.
// Python's builds have -fwrapv, under which only 64-bit indices vectorise well.
template <class Terms>
auto sum_along_row(int64_t count, Terms terms) {
  using Sums = decltype(terms(0));
  using R = std::remove_reference_t<decltype(Sums{}[0])>;
  constexpr int kSums = sizeof(Sums) / sizeof(R), kChain = 16 * kLanes;
  double totals[kSums] = {};
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kChain) {
    LaneSums<R> lanes[kSums];
    for (int64_t i = first; i < std::min(first + kChain, whole); i += kLanes) {
      R step[kSums][kLanes];
#pragma GCC unroll 1  // Unrolled first, it would be vectorised along the wrong loop.
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const Sums each = terms(i + lane);
        for (int k = 0; k < kSums; ++k) step[k][lane] = each[k];
      }
      for (int k = 0; k < kSums; ++k) lanes[k].add(step[k]);
    }
    for (int k = 0; k < kSums; ++k) totals[k] += lanes[k].total();
  }
  for (int64_t i = whole; i < count; ++i) {
    const Sums each = terms(i);
    for (int k = 0; k < kSums; ++k) totals[k] += each[k];
  }
  Sums sums;
  for (int k = 0; k < kSums; ++k) sums[k] = totals[k];
  return sums;
}

}  // namespace fused_ops::cpu
