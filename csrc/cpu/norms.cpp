#include "api/norms.h"

#include "api/partials.h"
#include "cpu/common/rows.h"
#include "math/norms.h"

namespace fused_ops {
namespace cpu {
namespace {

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

template <class R>
void add(const R* a, const R* b, R* sum, int64_t size) {
  vectorised([=] {
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) sum[i] = a[i] + b[i];
  });
}

template <bool kCentred, class R>
void forward(const Loop& rows, const Norm& norm) {
  enum { kX, kResidual, kResult, kSum };
  const int64_t size = rows.axes[0].size;
  const auto weight = read_vector<R>(norm.weight, size, norm.weight.data ? norm.offset : 1);
  const auto bias = read_vector<R>(norm.bias, kCentred ? size : 0, 0);
  share_rows(rows, [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R* x = row.read(kX);
      if (rows.operands[kResidual].data) {
        add(x, row.read(kResidual), row.destination(kSum), size);
        row.write(kSum);
        x = row.read(kSum);  // As it was rounded.
      }
      R* result = row.destination(kResult);
      vectorised(
          [&] { normalize<kCentred, R>(x, weight.get(), bias.get(), result, size, norm.eps); });
      row.write(kResult);
    }
  });
}

template <bool kCentred, class R>
void backward(const Loop& rows, const Norm& norm, std::array<Buffer, 2> totals) {
  enum { kX, kGrad, kSumGrad, kXGrad };
  const int64_t size = rows.axes[0].size;
  const int64_t count = row_count(rows);
  const int64_t height = std::clamp(kGrain / size, kShortestStrip, kLongestStrip);
  const int64_t strips = ceil_div(count, height);
  const auto weight = read_vector<R>(norm.weight, size, norm.weight.data ? norm.offset : 1);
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
        const R *x = row.read(kX), *grad = row.read(kGrad);
        R* x_grad = row.destination(kXGrad);
        vectorised([&] {
          differentiate<kCentred, R>(x, grad, weight.get(), x_grad, sums[0], sums[1], size,
                                     norm.eps);
        });
        if (rows.operands[kSumGrad].data) add(x_grad, row.read(kSumGrad), x_grad, size);
        row.write(kXGrad);
      }
    }
  });
  for (int k = 0; k < 2; ++k) {
    if (partials[k]) add_partial_rows(Cpu{}, partials[k].get(), strips, size, totals[k]);
  }
}

}  // namespace
}  // namespace cpu

void norm_forward(Cpu, const Loop& rows, const Norm& norm) {
  visit_arithmetic(rows.operands[0].dtype, [&]<class R>() {
    (norm.is_centred ? cpu::forward<true, R> : cpu::forward<false, R>)(rows, norm);
  });
}

void norm_backward(Cpu, const Loop& rows, const Norm& norm, Buffer weight_grad, Buffer bias_grad) {
  visit_arithmetic(rows.operands[0].dtype, [&]<class R>() {
    const auto run = norm.is_centred ? cpu::backward<true, R> : cpu::backward<false, R>;
    run(rows, norm, {weight_grad, bias_grad});
  });
}

}  // namespace fused_ops
