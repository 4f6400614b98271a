#include "api/gated_norm.h"

#include "cpu/norm_rows.h"
#include "math/activations.h"

namespace fused_ops {
namespace cpu {
namespace {

template <class R>
void forward(const Loop& rows, const Norm& norm, int activation) {
  enum { kX, kGate, kResult };
  const int64_t size = rows.axes[0].size;
  share_rows(rows, [&](int64_t begin, int64_t end) {
    const VectorValues<R> weight(norm.weight, size, norm.weight.data ? 0 : 1);
    Row<R> row(rows);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R *x = row.read(kX), *gate = row.read(kGate);
      R* result = row.destination(kResult);
      vectorised([&] { normalize<false, R>(x, weight.get(), nullptr, result, size, norm.eps); });
      math::visit_activation(math::Activations{}, activation, [&]<class Activation>(Activation) {
        for_each_column(size, [=](int64_t i) {
          result[i] *= Activation::template value<kPrecisionOf<R>>(gate[i]);
        });
      });
      row.write(kResult);
    }
  });
}

template <class R>
void backward(const Loop& rows, const Norm& norm, int activation, Buffer total) {
  enum { kX, kGate, kGrad, kXGrad, kGateGrad, kScratch };
  const int64_t size = rows.axes[0].size;
  const VectorValues<R> weight(norm.weight, size, norm.weight.data ? 0 : 1);
  sum_down_columns<R>(rows, {total}, [&](Row<R>& row, R* weight_grad, R*) {
    const R *x = row.read(kX), *gate = row.read(kGate), *grad = row.read(kGrad);
    R *x_grad = row.destination(kXGrad), *gate_grad = row.destination(kGateGrad);
    R* norm_grad = row.destination(kScratch);
    vectorised([&] { normalize<false, R>(x, weight.get(), nullptr, gate_grad, size, norm.eps); });
    math::visit_activation(math::Activations{}, activation, [&]<class Activation>(Activation) {
      for_each_column(size, [=](int64_t i) {
        const auto own = Activation::template evaluate<kPrecisionOf<R>>(gate[i]);
        norm_grad[i] = grad[i] * own.value, gate_grad[i] *= grad[i] * own.slope;
      });
    });
    vectorised([&] {
      differentiate<false, R>(x, norm_grad, weight.get(), x_grad, weight_grad, nullptr, size,
                              norm.eps);
    });
    row.write(kXGrad), row.write(kGateGrad);
  });
}

}  // namespace
}  // namespace cpu

void gated_norm_forward(Cpu, const Loop& rows, const Norm& norm, int activation) {
  visit_arithmetic(rows.operands[0].dtype,
                   [&]<class R>() { cpu::forward<R>(rows, norm, activation); });
}

void gated_norm_backward(Cpu, const Loop& rows, const Norm& norm, int activation,
                         Buffer weight_grad) {
  visit_arithmetic(rows.operands[0].dtype,
                   [&]<class R>() { cpu::backward<R>(rows, norm, activation, weight_grad); });
}

}  // namespace fused_ops
