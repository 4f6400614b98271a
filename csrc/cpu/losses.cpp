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

template <class R, class Cap, class Objective>
math::Summary<R> summarize(const R* logits, int64_t size, Cap cap, Objective objective) {
  const R peak = cap(highest(logits, size)).value;
  const auto sums =
      sum_along_row(size, [=](int64_t i) { return objective.share(cap(logits[i]).value, peak); });
  return {peak, sums[0], sums[1], R(size)};
}

// The target comes first, since `result` may be `logits`.
template <class R, class Gradient>
void differentiate(const R* logits, R* result, int64_t size, int64_t target, Gradient gradient) {
  const bool has_target = target >= 0 && target < size;
  const R at_target = has_target ? gradient(logits[target], true) : 0;
#pragma GCC ivdep
  for (int64_t i = 0; i < size; ++i) result[i] = gradient(logits[i], false);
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

// Calls body<R>(row, its number, cap, objective).
template <class Body>
void for_each_row_of_logits(const Loop& rows, const Loss& loss, const Body& body) {
  visit_arithmetic(rows.operands[kLogits].dtype, [&]<class R>() {
    math::visit_softcap<R>(loss.softcap, [&](auto cap) {
      loss.visit_objective<R>(rows.axes[0].size, [&](auto objective) {
        for_each_row<R>(rows,
                        [&](Row<R>& row, int64_t number) { body(row, number, cap, objective); });
      });
    });
  });
}

}  // namespace
}  // namespace cpu

void loss_terms(Cpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes) {
  const auto run = [&]<class R, class O>(cpu::Row<R>& row, int64_t number, auto cap, O objective) {
    const R* logits = row.read(kLogits);
    math::Summary<R> summary;
    cpu::vectorised([&] { summary = cpu::summarize(logits, row.size(), cap, objective); });
    const auto logit = [&](int64_t column) { return cap(logits[column]).value; };
    typename O::Slopes found;
    Terms<R>(terms).store(number, objective.terms(summary, loss.targets[number], logit, found));
    if (slopes) reinterpret_cast<typename O::Slopes*>(slopes)[number] = found;
  };
  cpu::for_each_row_of_logits(rows, loss, run);
}

void loss_gradient(Cpu, const Loop& rows, const Loss& loss, char* slopes, TermFactors grads) {
  const auto run = [&]<class R, class O>(cpu::Row<R>& row, int64_t number, auto cap, O objective) {
    const auto own = reinterpret_cast<const typename O::Slopes*>(slopes)[number];
    R* result = row.destination(kRowResult);
    if (own.are_zero()) {
      std::fill_n(result, row.size(), 0);
    } else {
      const R* logits = row.read(kLogits);
      const auto gradient = [=, grad = grads.of<R>(number)](R logit, bool is_target) {
        return objective.gradient(own, cap(logit), is_target, grad);
      };
      cpu::vectorised(
          [&] { cpu::differentiate(logits, result, row.size(), loss.targets[number], gradient); });
    }
    row.write(kRowResult);
  };
  cpu::for_each_row_of_logits(rows, loss, run);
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
