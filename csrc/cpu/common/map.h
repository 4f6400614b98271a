// The elementwise loop on the CPU: applies a functor to every element of a Loop.
#pragma once

#include <algorithm>
#include <utility>

#include "api/parallel.h"
#include "cpu/common/blocks.h"
#include "cpu/common/simd.h"

namespace fused_ops::cpu {

template <class Functor, class R, int kInputs, int... kIn>
auto call(const Functor& functor, const Array<const R*, kInputs>& inputs, int i,
          std::integer_sequence<int, kIn...>) {
  return functor(inputs[kIn][i]...);
}

// Fills the first `count` elements of each output, and the padding after them.
template <class Functor, class R, int kInputs, int kOutputs>
void apply(Functor functor, Array<const R*, kInputs> inputs, Array<R*, kOutputs> outputs,
           int count) {
  vectorised([=] {
    // Local copies, which the stores below cannot alias.
    const auto own = functor;
    const auto from = inputs;
    const auto to = outputs;
    const int end = padded(count);
#pragma GCC ivdep
    for (int i = 0; i < end; ++i) {
      const auto results = call(own, from, i, std::make_integer_sequence<int, kInputs>{});
      for (int k = 0; k < kOutputs; ++k) to[k][i] = results[k];
    }
  });
}

// With kAddsTerm, the functor's last result is added to the operand after the outputs.
template <int kInputs, int kOutputs, bool kAddsTerm, class Functor>
void map_range(const Loop& loop, int64_t begin, int64_t end, const Functor& functor) {
  static_assert(kInputs + kOutputs + kAddsTerm <= kMaxOperands);
  using R = typename Functor::R;
  alignas(64) R scratch[kInputs + kOutputs + kAddsTerm][kBlock];
  Array<const R*, kInputs> inputs;
  Array<R*, kOutputs + kAddsTerm> outputs;
  if constexpr (kAddsTerm) outputs[kOutputs] = scratch[kInputs + kOutputs];
  for (Blocks blocks(loop, begin, end); blocks.next();) {
    for (int k = 0; k < kInputs; ++k) inputs[k] = blocks.read(k, scratch[k]);
    for (int k = 0; k < kOutputs; ++k) {
      outputs[k] = blocks.destination(kInputs + k, scratch[kInputs + k]);
    }
    apply(functor, inputs, outputs, blocks.size());
    for (int k = 0; k < kOutputs; ++k) blocks.write(kInputs + k, outputs[k]);
    if constexpr (kAddsTerm) blocks.add(kInputs + kOutputs, outputs[kOutputs]);
  }
}

// Calls body(begin, end) on several threads. They start at whole blocks, to stay aligned.
template <class Body>
void share_blocks(const Loop& loop, const Body& body) {
  const int64_t count = element_count(loop.axes);
  parallel_for(ceil_div(count, kBlock), kGrain / kBlock, [&](int64_t begin, int64_t end) {
    body(begin * kBlock, std::min(end * kBlock, count));
  });
}

template <int kInputs, int kOutputs, class Functor>
void map(const Loop& loop, const Functor& functor) {
  share_blocks(loop, [&](int64_t begin, int64_t end) {
    map_range<kInputs, kOutputs, /*kAddsTerm=*/false>(loop, begin, end, functor);
  });
}

}  // namespace fused_ops::cpu
