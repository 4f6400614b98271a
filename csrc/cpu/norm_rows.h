// A norm and its gradients, for rows that lie in plain arrays.
#pragma once

#include "api/partials.h"
#include "cpu/common/rows.h"
#include "math/norms.h"

namespace fused_ops::cpu {

// The rows whose parameter gradients one task adds up. That depends on the shape alone.
constexpr int64_t kShortestStrip = 16, kLongestStrip = 64;

// make(mean) gives the Normalizer of a row less that mean.
template <class R, class Make>
auto centred_enough(R& mean, Make make) {
  const auto normalizer = make(mean = 0);
  return normalizer.has_cancelled() ? make(mean = normalizer.mean()) : normalizer;
}

template <bool kCentred, class R>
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
    result[i] = kCentred ? scaled + bias[i] : scaled;
  }
}

template <bool kCentred, class R>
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
    if constexpr (kCentred) bias_grad[i] += grad[i];
  }
}

// Calls visit(row, first_sums, second_sums) for each row, which adds that row's terms to the sums.
// Each of the `totals` is a dense vector, or absent.
template <class R, class Visit>
void sum_down_columns(const Loop& rows, std::array<Buffer, 2> totals, const Visit& visit) {
  const int64_t size = rows.axes[0].size, count = row_count(rows);
  const int64_t height = std::clamp(kGrain / size, kShortestStrip, kLongestStrip);
  const int64_t strips = ceil_div(count, height);
  std::unique_ptr<R[]> partials[2];
  for (int k = 0; k < 2; ++k) partials[k].reset(totals[k].data ? new R[strips * size] : nullptr);

  parallel_for(strips, ceil_div(kGrain, height * size), [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    const auto unwanted = std::make_unique<R[]>(2 * size);
    for (int64_t strip = begin; strip < end; ++strip) {
      R* sums[2];
      for (int k = 0; k < 2; ++k) {
        sums[k] = partials[k] ? &partials[k][strip * size] : &unwanted[k * size];
        std::fill_n(sums[k], size, 0);
      }
      for (int64_t index = strip * height; index < std::min((strip + 1) * height, count); ++index) {
        row.move_to(index);
        visit(row, sums[0], sums[1]);
      }
    }
  });
  for (int k = 0; k < 2; ++k) {
    if (partials[k]) add_partial_rows(Cpu{}, partials[k].get(), strips, size, totals[k]);
  }
}

}  // namespace fused_ops::cpu
