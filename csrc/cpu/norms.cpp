#include "api/norms.h"

#include "cpu/norm_rows.h"

namespace fused_ops {
namespace cpu {
namespace {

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
  share_rows(rows, [&](int64_t begin, int64_t end) {
    // Each thread makes any copy itself, which is quicker than reading another core's cache.
    const VectorValues<R> weight(norm.weight, size, norm.weight.data ? norm.offset : 1);
    const VectorValues<R> bias(norm.bias, kCentred ? size : 0, 0);
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R* x = row.read(kX);
      if (rows.operands[kResidual].data) {
        add(x, row.read(kResidual), row.destination(kSum), size);
        row.write(kSum);
        x = row.read(kSum);  // The norm takes the sum as it was rounded and stored.
      } else if (rows.operands[kSum].data) {
        std::copy_n(x, size, row.destination(kSum));
        row.write(kSum);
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
  const VectorValues<R> weight(norm.weight, size, norm.weight.data ? norm.offset : 1);
  sum_down_columns<R>(rows, totals, [&](Row<R>& row, R* weight_grad, R* bias_grad) {
    const R *x = row.read(kX), *grad = row.read(kGrad);
    R* x_grad = row.destination(kXGrad);
    vectorised([&] {
      differentiate<kCentred, R>(x, grad, weight.get(), x_grad, weight_grad, bias_grad, size,
                                 norm.eps);
    });
    if (rows.operands[kSumGrad].data) add(x_grad, row.read(kSumGrad), x_grad, size);
    row.write(kXGrad);
  });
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
