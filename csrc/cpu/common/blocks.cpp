#include "cpu/common/blocks.h"

#include <algorithm>

#include "cpu/common/convert.h"
#include "cpu/common/simd.h"

namespace fused_ops::cpu {
namespace {

// Rows of this length fill the vector units well enough to get blocks of their own.
constexpr int kLongRun = 256;

template <class R>
double total_of(const R* values, int count) {
  double total = 0;
  const int whole = count / kLanes * kLanes;
  if (whole > 0) {
    double lanes[kLanes] = {};
    for (int i = 0; i < whole; i += kLanes) {
#pragma GCC unroll 1  // Unrolled first, it would be vectorised along the wrong loop.
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane];
    }
    for (double lane : lanes) total += lane;
  }
  for (int i = whole; i < count; ++i) total += values[i];
  return total;
}

}  // namespace

Blocks::Blocks(const Loop& loop, int64_t begin, int64_t end)
    : loop_(loop), index_(loop.axes.size()), remaining_(end - begin) {
  advance(begin);
}

void Blocks::advance(int64_t steps) {
  for (size_t d = 0; d < index_.size() && steps > 0; ++d) {
    const Axis& axis = loop_.axes[d];
    const int64_t target = index_[d] + steps;
    steps = target < axis.size ? 0 : target == axis.size ? 1 : target / axis.size;
    const int64_t moved = target - steps * axis.size - index_[d];
    index_[d] += moved;
    for (int k = 0; k < kMaxOperands; ++k) position_[k] += moved * axis.strides[k];
  }
}

bool Blocks::next() {
  const int64_t row = loop_.axes[0].size;
  size_ = run_count_ = 0;
  while (remaining_ > 0 && size_ < kBlock) {
    const int count = std::min({row - index_[0], remaining_, int64_t{kBlock - size_}});
    runs_[run_count_++] = {position_, count};
    size_ += count;
    remaining_ -= count;
    advance(count);
    if (row >= kLongRun) break;  // A single run can be used in place.
  }
  return size_ > 0;
}

template <class R>
R* Blocks::in_place(int operand) const {
  const Buffer& buffer = loop_.operands[operand];
  const bool usable = buffer.element_size == sizeof(R) && run_count_ == 1 && size_ % kLanes == 0 &&
                      loop_.axes[0].strides[operand] == 1;
  return usable ? reinterpret_cast<R*>(buffer.data) + runs_[0].start[operand] : nullptr;
}

template <class R>
const R* Blocks::read(int operand, R* scratch) const {
  if (const R* values = in_place<R>(operand)) return values;
  const Buffer& buffer = loop_.operands[operand];
  const int64_t stride = loop_.axes[0].strides[operand];
  visit_dtype(Types<Half, BFloat16, float, double, uint8_t>{}, buffer.dtype, [&]<class T>() {
    vectorised([&] {
      R* to = scratch;
      for (const Run& run : runs()) {
        const T* from = reinterpret_cast<const T*>(buffer.data) + run.start[operand];
        for_each_offset(run.size, stride, [=](int64_t i, int64_t at) { to[i] = widen(from[at]); });
        to += run.size;
      }
    });
  });
  std::fill(scratch + size_, scratch + padded(size_), R(0));
  return scratch;
}

template <class R>
R* Blocks::destination(int operand, R* scratch) const {
  R* values = in_place<R>(operand);
  return values ? values : scratch;
}

template <class R>
void Blocks::write(int operand, const R* values) const {
  const Buffer& buffer = loop_.operands[operand];
  if (!buffer.data || in_place<R>(operand)) return;
  const int64_t stride = loop_.axes[0].strides[operand];
  visit_float(buffer.dtype, [&]<class T>() {
    vectorised([&] {
      const R* from = values;
      for (const Run& run : runs()) {
        T* to = reinterpret_cast<T*>(buffer.data) + run.start[operand];
        for_each_offset(run.size, stride,
                        [=](int64_t i, int64_t at) { to[at] = narrow<T>(from[i]); });
        from += run.size;
      }
    });
  });
}

template <class R>
void Blocks::add(int operand, const R* values) const {
  const Buffer& buffer = loop_.operands[operand];
  const int64_t stride = loop_.axes[0].strides[operand];
  visit_dtype(Types<float, double>{}, buffer.dtype, [&]<class T>() {
    vectorised([&] {
      const R* from = values;
      for (const Run& run : runs()) {
        T* to = reinterpret_cast<T*>(buffer.data) + run.start[operand];
        if (stride == 0) {
          *to += total_of(from, run.size);
        } else {
          for_each_offset(run.size, stride, [=](int64_t i, int64_t at) { to[at] += from[i]; });
        }
        from += run.size;
      }
    });
  });
}

template void Blocks::add(int, const float*) const;
template void Blocks::add(int, const double*) const;
template const float* Blocks::read(int, float*) const;
template const double* Blocks::read(int, double*) const;
template float* Blocks::destination(int, float*) const;
template double* Blocks::destination(int, double*) const;
template void Blocks::write(int, const float*) const;
template void Blocks::write(int, const double*) const;

}  // namespace fused_ops::cpu
