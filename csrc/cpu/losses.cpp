#include "api/losses.h"

#include "cpu/common/rows.h"

namespace fused_ops {
namespace cpu {
namespace {

template <class R>
R highest(const R* values, int64_t size) {
  R lanes[kLanes];
  std::fill_n(lanes, kLanes, math::kLowestPeak<R>);
  const auto take = [&](int64_t first, int64_t count) {
#pragma GCC unroll 1  // Unrolled first, it would be vectorised along the wrong loop.
    for (int64_t i = 0; i < count; ++i) lanes[i] = math::at_least(lanes[i], values[first + i]);
  };
  for (int64_t first = 0; first + kLanes <= size; first += kLanes) take(first, kLanes);
  take(size - size % kLanes, size % kLanes);
  return *std::max_element(lanes, lanes + kLanes);
}

template <class R, class Cap>
math::Summary<R> summarize(const R* logits, int64_t size, Cap cap) {
  const R peak = cap(highest(logits, size)).value;
  const auto sums = sum_along_row(size, [=](int64_t i) {
    const R below = cap(logits[i]).value - peak;
    return Array<R, 2>{math::exp_nonpositive(below), below};
  });
  return {peak, sums[0], sums[1], R(size)};
}

// The target comes first, since `result` may be `logits`.
template <class R, class Cap>
void differentiate(const R* logits, R* result, int64_t size, Cap cap, math::Slopes<R> slopes,
                   int64_t target, R grad) {
  const bool has_target = target >= 0 && target < size;
  const R at_target = has_target ? slopes.gradient(cap(logits[target]), true, grad) : 0;
#pragma GCC ivdep
  for (int64_t i = 0; i < size; ++i) result[i] = slopes.gradient(cap(logits[i]), false, grad);
  if (has_target) result[target] = at_target;
}

// Calls body(row, its number), on several threads.
template <class R, class Body>
void for_each_row(const Loop& rows, const Body& body) {
  share_rows(rows, [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      body(row, row.start(kRowNumber));
    }
  });
}

// Calls body<R>(row, its number, cap).
template <class Body>
void for_each_row_of_logits(const Loop& rows, const Loss& loss, const Body& body) {
  visit_arithmetic(rows.operands[kLogits].dtype, [&]<class R>() {
    math::visit_softcap<R>(loss.softcap, [&](auto cap) {
      for_each_row<R>(rows, [&](Row<R>& row, int64_t number) { body(row, number, cap); });
    });
  });
}

}  // namespace
}  // namespace cpu

void cross_entropy_terms(Cpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes) {
  cpu::for_each_row_of_logits(rows, loss, [&]<class R>(cpu::Row<R>& row, int64_t number, auto cap) {
    const R* logits = row.read(kLogits);
    math::Summary<R> summary;
    cpu::vectorised([&] { summary = cpu::summarize(logits, row.size(), cap); });
    const auto entropy = loss.over<R>(row.size());
    const auto logit = [&](int64_t column) { return cap(logits[column]).value; };
    const int64_t target = loss.targets[number];
    math::Slopes<R> found;
    Terms<R>(terms).store(number, entropy.loss(summary, target, logit, found),
                          entropy.counts(target));
    if (slopes) reinterpret_cast<math::Slopes<R>*>(slopes)[number] = found;
  });
}

void cross_entropy_gradient(Cpu, const Loop& rows, const Loss& loss, char* slopes,
                            RowFactors grad) {
  cpu::for_each_row_of_logits(rows, loss, [&]<class R>(cpu::Row<R>& row, int64_t number, auto cap) {
    const auto own = reinterpret_cast<const math::Slopes<R>*>(slopes)[number];
    R* result = row.destination(kRowResult);
    if (own.are_zero()) {
      std::fill_n(result, row.size(), 0);
    } else {
      const R* logits = row.read(kLogits);
      cpu::vectorised([&] {
        cpu::differentiate(logits, result, row.size(), cap, own, loss.targets[number],
                           grad.of<R>(number));
      });
    }
    row.write(kRowResult);
  });
}

void scale_rows(Cpu, const Loop& rows, RowFactors factors) {
  visit_arithmetic(rows.operands[0].dtype, [&]<class R>() {
    cpu::for_each_row<R>(rows, [&](cpu::Row<R>& row, int64_t number) {
      const R* values = row.read(0);
      std::transform(values, values + row.size(), row.destination(kRowResult),
                     [factor = factors.of<R>(number)](R value) { return value * factor; });
      row.write(kRowResult);
    });
  });
}

}  // namespace fused_ops
