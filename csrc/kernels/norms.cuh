// What the kernels that normalize a row share.
#pragma once

#include "kernels/common/rows.cuh"
#include "math/norms.h"

namespace fused_ops::cuda {

// From the row's sums of terms(x less `mean`, pack, i). False as for Row::reduce.
template <bool kCentred, class Row, class T, int kWidth, int kPacks, class Terms, class R,
          class Statistics>
__device__ __forceinline__ bool find_statistics(Row& row, const Array<Pack<T, kWidth>, kPacks>& x,
                                                Terms terms, const math::NormOptions<R>& options,
                                                Statistics& statistics, R& mean) {
  const auto sum = [&](auto centred, Statistics& found) {
    auto sums = terms(centred(0, 0), 0, 0);
#pragma unroll
    for (int i = 1; i < kPacks * kWidth; ++i) {
      sums = Add{}(sums, terms(centred(i / kWidth, i % kWidth), i / kWidth, i % kWidth));
    }
    if (!row.reduce(sums)) return false;
    found = Statistics(sums, options);
    return true;
  };
  mean = 0;
  if (!sum([&](int p, int i) { return x[p].get(i); }, statistics)) return false;
  if constexpr (kCentred) {
    if (!row.any(statistics.has_cancelled())) return true;
    Statistics again;
    auto copy = x;
    forget_values(copy);
    const R first = statistics.mean();
    if (!sum([&](int p, int i) { return row.spans(p) ? copy[p].get(i) - first : 0; }, again)) {
      return false;
    }
    if (statistics.has_cancelled()) mean = first, statistics = again;
  }
  return true;
}

}  // namespace fused_ops::cuda
