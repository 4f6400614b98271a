#include "core/map_plan.h"

#include <algorithm>

#include "core/indexer.h"

namespace fused_ops {
namespace {

// Indices and offsets stay below this, with room for the last block's overhang.
constexpr int64_t kIndexLimit = (int64_t{1} << 31) - (1 << 16);

// From this length on, wide accesses gain more than a second launch for the remainder costs.
constexpr int64_t kLongRow = 1 << 22;

int64_t extent(const Axis& axis) { return (axis.size - 1) * std::ranges::max(axis.strides); }

bool fits_32_bits(const Loop& loop) {
  int64_t reach = 0;
  for (const Axis& axis : loop.axes) reach += extent(axis);
  return reach < kIndexLimit && element_count(loop.axes) < kIndexLimit;
}

}  // namespace

bool aligns_to(const Loop& loop, int width) {
  for (int k = 0; k < kMaxOperands; ++k) {
    const Buffer& operand = loop.operands[k];
    if (!operand.data || (operand.uniform && loop.axes[0].strides[k] == 0)) continue;
    if (operand.uniform && width > 1) return false;
    if (reinterpret_cast<uintptr_t>(operand.data) % (width * operand.element_size)) return false;
    if (width > 1 && loop.axes[0].strides[k] != 1) return false;
    for (size_t d = 1; d < loop.axes.size(); ++d) {
      if (loop.axes[d].strides[k] % width) return false;
    }
  }
  return true;
}

bool packs_into(const Loop& loop, int width) {
  return loop.axes[0].size % width == 0 && aligns_to(loop, width);
}

void for_each_piece(const Loop& loop, int width, const std::function<void(const Loop&)>& visit) {
  const Axes& axes = loop.axes;
  const auto cut = [&](const Axis* axis, int64_t at) {
    for_each_piece(slice(loop, axis - axes.begin(), 0, at), width, visit);
    for_each_piece(slice(loop, axis - axes.begin(), at, axis->size), width, visit);
  };
  const auto halve = [&](const Axis* axis) {
    const int64_t half = axis->size / 2;
    cut(axis, half > width ? half / width * width : half);
  };
  const int64_t row = axes[0].size;
  if (axes.size() > kMaxIndexedAxes) {
    halve(std::ranges::min_element(axes, {}, &Axis::size));
  } else if (!fits_32_bits(loop)) {
    halve(std::ranges::max_element(axes, {}, extent));
  } else if (row >= kLongRow && row % width != 0 && aligns_to(loop, width)) {
    cut(axes.begin(), row / width * width);
  } else {
    visit(loop);
  }
}

Segments::Segments(const Loop& loop, int width, int count) : axes(loop.axes) {
  const auto packs = [&](size_t d) { return axes[d].size / (d == 0 ? width : 1); };
  size_t longest = 0;
  for (size_t d = 1; d < axes.size(); ++d) {
    if (packs(d) >= packs(longest)) longest = d;
  }
  int64_t length = ceil_div(packs(longest), count);
  // Starting on a round number keeps a warp's accesses aligned, where that adds little overlap.
  if (count > 1 && length >= 100 * kWarpSize) length = round_up(length, kWarpSize);
  cut_ = axes[longest];
  length_ = axes[longest].size = length * (longest == 0 ? width : 1);
}

Offsets Segments::start(int segment) const {
  Offsets offsets = cut_.strides;
  for (int64_t& offset : offsets) offset *= std::min(segment * length_, cut_.size - length_);
  return offsets;
}

std::optional<Loop> pair_up(const Loop& loop, int first) {
  const Buffer& even = loop.operands[first];
  if (!even.data || loop.operands[first + 1].data != even.data + even.element_size) return {};
  const auto drop_second = [&](auto& items) {
    std::shift_left(items.begin() + first + 1, items.end(), 1);
    items.back() = {};
  };
  Loop paired = loop;
  paired.operands[first].element_size *= 2;
  drop_second(paired.operands);
  for (Axis& axis : paired.axes) {
    if (axis.strides[first] != axis.strides[first + 1] || axis.strides[first] % 2) return {};
    axis.strides[first] /= 2;
    drop_second(axis.strides);
  }
  return paired;
}

}  // namespace fused_ops
