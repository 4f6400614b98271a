// A norm and its gradients, for rows that lie in plain arrays.
#pragma once

#include "api/partials.h"
#include "cpu/common/rows.h"
#include "math/norms.h"

namespace fused_ops::cpu {

// The rows whose parameter gradients one task adds up. That depends on the shape alone.
// Each strip writes a row of partial sums, so strips grow once there are enough for all threads.
constexpr int64_t kShortestStrip = 16, kLongestStrip = 64, kEnoughStrips = 64;

// make(mean) gives the Normalizer of a row less that mean.
template <class R, class Make>
auto centred_enough(R& mean, Make make) {
  // With `?:` in place of the `if`, GCC copies the result through memory, which stalls each row.
  auto normalizer = make(mean = 0);
  if (normalizer.has_cancelled()) normalizer = make(mean = normalizer.mean());
  return normalizer;
}

template <bool kCentred, class R, bool kShifts = kCentred>
void normalize(const R* x, const R* weight, const R* bias, R* result, int64_t size, R eps) {
  using Normalizer = math::Normalizer<R, kCentred>;
  R mean;
  const Normalizer normalizer = centred_enough(mean, [=](R rough) {
    const auto terms = [=](int64_t i) { return Normalizer::terms(x[i] - rough); };
    return Normalizer(sum_along_row(size, terms), {eps, size});
  });
#pragma GCC ivdep
  for (int64_t i = 0; i < size; ++i) {
    const R scaled = normalizer.normalized(x[i] - mean) * weight[i];
    result[i] = kShifts ? scaled + bias[i] : scaled;
  }
}

template <bool kCentred, class R, bool kShifts = kCentred>
void differentiate(const R* x, const R* grad, const R* weight, R* x_grad, R* weight_grad,
                   R* bias_grad, int64_t size, R eps) {
  using Gradient = math::NormGradient<R, kCentred>;
  R mean;
  const Gradient gradient = centred_enough(mean, [=](R rough) {
    const auto terms = [=](int64_t i) {
      return Gradient::terms(x[i] - rough, grad[i] * weight[i]);
    };
    return Gradient(sum_along_row(size, terms), {eps, size});
  });
#pragma GCC ivdep
  for (int64_t i = 0; i < size; ++i) {
    const R normalized = gradient.normalized(x[i] - mean);
    x_grad[i] = gradient.input_grad(normalized, grad[i] * weight[i]);
    weight_grad[i] += grad[i] * normalized;
    if constexpr (kShifts) bias_grad[i] += grad[i];
  }
}

// Calls visit(row, sums) for each row, which adds that row's terms to each of the kCount sums.
template <class R, int kCount, class Visit>
void sum_down_columns(const Loop& rows, const GroupTotals<kCount>& wanted, const Visit& visit) {
  const int64_t size = rows.axes[0].size, groups = wanted.group_count();
  const int64_t count = row_count(rows) / groups;
  const int64_t height =
      std::clamp(std::max(kGrain / size, count / kEnoughStrips), kShortestStrip, kLongestStrip);
  const int64_t strips = ceil_div(count, height);
  Aligned<R> partials[kCount];
  for (int k = 0; k < kCount; ++k) {
    if (wanted.totals[k].buffer.data) partials[k] = aligned_array<R>(groups * strips * size);
  }

  parallel_for(groups * strips, ceil_div(kGrain, height * size), [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    Visit own = visit;  // Each thread's copy may keep what it has read.
    const auto unwanted = aligned_array<R>(kCount * size);
    for (int64_t strip = begin; strip < end; ++strip) {
      Array<R*, kCount> sums;
      for (int k = 0; k < kCount; ++k) {
        sums[k] = partials[k] ? &partials[k][strip * size] : &unwanted[k * size];
        std::fill_n(sums[k], size, 0);
      }
      const int64_t first = strip % strips * height;
      for (int64_t index = first; index < std::min(first + height, count); ++index) {
        row.move_to(strip / strips * count + index);
        own(row, sums);
      }
    }
  });
  for (int k = 0; k < kCount; ++k) {
    if (partials[k]) wanted.add(Cpu{}, k, partials[k].get(), strips);
  }
}

// With one group, and visit(row, first_sums, second_sums). Each total is a dense vector, or absent.
template <class R, class Visit>
void sum_down_columns(const Loop& rows, std::array<Buffer, 2> totals, const Visit& visit) {
  const int64_t size[] = {rows.axes[0].size}, stride[] = {1};
  const GroupTotals<2> wanted{size, {{totals[0], size, stride}, {totals[1], size, stride}}};
  sum_down_columns<R>(rows, wanted,
                      [&](Row<R>& row, Array<R*, 2> sums) { visit(row, sums[0], sums[1]); });
}

}  // namespace fused_ops::cpu
