// Sums a functor's terms over a Loop on the CPU. The work is cut up by shape alone, so
// the bits do not depend on the number of threads.
#pragma once

#include "cpu/common/map.h"

namespace fused_ops::cpu {

// Adds the terms of a loop's elements number `begin` to `end` to its result, a dense array.
using AddTerms = std::function<void(const Loop& loop, int64_t begin, int64_t end)>;

// Operand `result` has stride 0 along the summed axes, and gets the sums times `scale`.
void sum_in_tasks(const Loop& loop, int result, double scale, const AddTerms& add_terms);

// The functor gives its outputs and then its term. The result is the loop's last operand.
template <int kInputs, int kOutputs, class Functor>
void sum(const Loop& loop, const Functor& functor, double scale) {
  sum_in_tasks(loop, kInputs + kOutputs, scale, [&](const Loop& part, int64_t begin, int64_t end) {
    map_range<kInputs, kOutputs, /*kAddsTerm=*/true>(part, begin, end, functor);
  });
}

}  // namespace fused_ops::cpu
