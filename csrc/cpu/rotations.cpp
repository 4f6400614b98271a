#include "api/rotations.h"

#include "cpu/common/rows.h"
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

template <class R>
void rotate_rows(const Loop& rows, const Rotation& rotation) {
  enum { kX, kCos, kSin, kResult };
  constexpr decltype(&turn<false, false, R>) kTurns[2][2] = {
      {turn<false, false, R>, turn<false, true, R>}, {turn<true, false, R>, turn<true, true, R>}};
  const auto turn_row = kTurns[rotation.is_adjacent][rotation.is_per_pair];
  const int width = rotation.width, table_size = rotation.is_per_pair ? width / 2 : width;
  share_rows(rows, [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R* x = row.read(kX);
      R* result = row.destination(kResult);
      turn_row(x, row.read(kCos, table_size), row.read(kSin, table_size), result, width / 2,
               rotation.is_transposed);
      std::copy(x + width, x + row.size(), result + width);
      row.write(kResult);
    }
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

}  // namespace fused_ops
