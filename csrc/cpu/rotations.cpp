#include "api/rotations.h"

#include "cpu/norm_rows.h"
#include "math/rotations.h"

namespace fused_ops {
namespace cpu {
namespace {

template <bool kAdjacent, bool kPerPair, class R>
void turn(const R* x, const R* cos, const R* sin, R* result, int64_t pairs, bool is_transposed) {
  const auto run = [=](auto sines) {
#pragma GCC ivdep
    for (int64_t i = 0; i < pairs; ++i) {
      const int64_t first = kAdjacent ? 2 * i : i, second = first + (kAdjacent ? 1 : pairs);
      const auto of = [=](const R* table) {
        return math::Both<R>{table[kPerPair ? i : first], table[kPerPair ? i : second]};
      };
      const auto turned = math::rotated<R>({x[first], x[second]}, of(cos), sines(of(sin)));
      result[first] = turned[0];
      result[second] = turned[1];
    }
  };
  vectorised([=] {
    if (is_transposed) return run([](const math::Both<R>& both) { return math::transposed(both); });
    run(std::identity{});
  });
}

// Turns one row's features with that row's tables, and copies those beyond the width.
template <class R>
void turn_row(Row<R>& row, const R* x, R* result, const Rotation& rotation) {
  constexpr decltype(&turn<false, false, R>) kTurns[2][2] = {
      {turn<false, false, R>, turn<false, true, R>}, {turn<true, false, R>, turn<true, true, R>}};
  const int width = rotation.width, table_size = rotation.is_per_pair ? width / 2 : width;
  kTurns[rotation.is_adjacent][rotation.is_per_pair](x, row.read(kRotaryCos, table_size),
                                                     row.read(kRotarySin, table_size), result,
                                                     width / 2, rotation.is_transposed);
  std::copy(x + width, x + row.size(), result + width);
}

template <class R>
void rotate_rows(const Loop& rows, const Rotation& rotation) {
  share_rows(rows, [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      turn_row(row, row.read(kRotaryX), row.destination(kRotaryResult), rotation);
      row.write(kRotaryResult);
    }
  });
}

template <class R>
void normalize_and_rotate(const Loop& rows, const Norm& norm, const Rotation& rotation) {
  const int64_t size = rows.axes[0].size;
  share_rows(rows, [&](int64_t begin, int64_t end) {
    const VectorValues<R> weight(norm.weight, size, norm.weight.data ? norm.offset : 1);
    Row<R> row(rows);
    const auto normalized = std::make_unique<R[]>(size);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R* x = row.read(kRotaryX);
      vectorised(
          [&] { normalize<false, R>(x, weight.get(), nullptr, normalized.get(), size, norm.eps); });
      turn_row(row, normalized.get(), row.destination(kRotaryResult), rotation);
      row.write(kRotaryResult);
    }
  });
}

template <class R>
void rotate_back_and_differentiate(const Loop& rows, const Norm& norm, const Rotation& rotation,
                                   Buffer total) {
  const int64_t size = rows.axes[0].size;
  const VectorValues<R> weight(norm.weight, size, norm.weight.data ? norm.offset : 1);
  // There is no bias, so the memory of its sums can hold the gradient of the norm's result.
  sum_down_columns<R>(rows, {total, {}}, [&](Row<R>& row, R* weight_grad, R* norm_grad) {
    turn_row(row, row.read(kRotaryGrad), norm_grad, rotation);
    const R* x = row.read(kRotaryX);
    R* x_grad = row.destination(kRotaryResult);
    vectorised([&] {
      differentiate<false, R>(x, norm_grad, weight.get(), x_grad, weight_grad, nullptr, size,
                              norm.eps);
    });
    row.write(kRotaryResult);
  });
}

}  // namespace
}  // namespace cpu

void rotate(Cpu, std::span<const Loop> tensors, const Rotation& rotation) {
  for (const Loop& rows : tensors) {
    visit_arithmetic(rows.operands[0].dtype,
                     [&]<class R>() { cpu::rotate_rows<R>(rows, rotation); });
  }
}

bool rms_rotary_forward(Cpu, const Loop& rows, const Norm& norm, const Rotation& rotation) {
  visit_arithmetic(rows.operands[0].dtype,
                   [&]<class R>() { cpu::normalize_and_rotate<R>(rows, norm, rotation); });
  return true;
}

bool rms_rotary_backward(Cpu, const Loop& rows, const Norm& norm, const Rotation& rotation,
                         Buffer weight_grad) {
  visit_arithmetic(rows.operands[0].dtype, [&]<class R>() {
    cpu::rotate_back_and_differentiate<R>(rows, norm, rotation, weight_grad);
  });
  return true;
}

}  // namespace fused_ops
