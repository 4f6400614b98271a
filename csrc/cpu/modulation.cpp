#include "api/modulation.h"

#include <utility>
#include <vector>

#include "cpu/norm_rows.h"

namespace fused_ops {
namespace cpu {
namespace {

// An operand plus a constant, or that constant alone. It is read again only if its row is another.
template <class R>
class Modulator {
 public:
  Modulator(const Loop& rows, int operand, R offset, R absent = 0)
      : operand_(operand),
        is_present_(rows.operands[operand].data),
        offset_(offset),
        values_(rows.axes[0].size, offset + absent) {}

  const R* of(Row<R>& row) {
    if (is_present_ && std::exchange(start_, row.start(operand_)) != row.start(operand_)) {
      for_each_column(row.size(), [from = row.read(operand_), to = values_.data(),
                                   offset = offset_](int64_t i) { to[i] = offset + from[i]; });
    }
    return values_.data();
  }

 private:
  int operand_;
  bool is_present_;
  R offset_;
  std::vector<R> values_;
  int64_t start_ = -1;
};

template <bool kCentred, class R>
void forward(const Loop& rows, const Modulation& modulation) {
  using enum ModulatedForward::Operand;
  const int64_t size = rows.axes[0].size;
  share_rows(rows, [&](int64_t begin, int64_t end) {
    Row<R> row(rows);
    Modulator<R> gates(rows, kGate, 0, 1), shifts(rows, kShift, 0);
    Modulator<R> scales(rows, kScale, modulation.offset);
    for (int64_t index = begin; index < end; ++index) {
      row.move_to(index);
      const R* x = row.read(kX);
      if (rows.operands[kResidual].data) {
        for_each_column(size, [x, residual = row.read(kResidual), gate = gates.of(row),
                               sum = row.destination(kSum)](int64_t i) {
          sum[i] = x[i] * gate[i] + residual[i];
        });
        row.write(kSum);
        if (!rows.operands[kResult].data) continue;
        x = row.read(kSum);  // The norm takes the sum as it was rounded and stored.
      }
      const R *scale = scales.of(row), *shift = shifts.of(row);
      R* result = row.destination(kResult);
      vectorised([&] {
        normalize<kCentred, R, /*kShifts=*/true>(x, scale, shift, result, size, modulation.eps);
      });
      row.write(kResult);
    }
  });
}

template <bool kCentred, class R>
void backward(const Loop& rows, const Modulation& modulation, const GroupTotals<3>& totals) {
  using enum ModulatedBackward::Operand;
  using enum ModulatedBackward::Total;
  const int64_t size = rows.axes[0].size;
  const auto has = [&](int operand) { return rows.operands[operand].data != nullptr; };
  sum_down_columns<R>(
      rows, totals,
      [&, scales = Modulator<R>(rows, kScale, modulation.offset),
       gates = Modulator<R>(rows, kGate, 0)](Row<R>& row, Array<R*, 3> sums) mutable {
        R* total = row.destination(kInputGrad);
        if (has(kGrad)) {
          const R *input = row.read(kInput), *grad = row.read(kGrad), *scale = scales.of(row);
          vectorised([&] {
            differentiate<kCentred, R, /*kShifts=*/true>(input, grad, scale, total,
                                                         sums[kScaleGrad], sums[kShiftGrad], size,
                                                         modulation.eps);
          });
        } else {
          std::fill_n(total, size, 0);
        }
        if (has(kSumGrad)) {
          for_each_column(size, [=, more = row.read(kSumGrad)](int64_t i) { total[i] += more[i]; });
        }
        row.write(kInputGrad);
        if (has(kX)) {
          for_each_column(size, [=, x = row.read(kX), sum = sums[kGateGrad]](int64_t i) {
            sum[i] += total[i] * x[i];
          });
        }
        if (has(kXGrad)) {
          for_each_column(size, [=, gate = gates.of(row), x_grad = row.destination(kXGrad)](
                                    int64_t i) { x_grad[i] = total[i] * gate[i]; });
          row.write(kXGrad);
        }
      });
}

}  // namespace
}  // namespace cpu

void modulated_forward(Cpu, const Loop& rows, const Modulation& modulation) {
  visit_arithmetic(rows.operands[ModulatedForward::kX].dtype, [&]<class R>() {
    (modulation.is_centred ? cpu::forward<true, R> : cpu::forward<false, R>)(rows, modulation);
  });
}

void modulated_backward(Cpu, const Loop& rows, const Modulation& modulation,
                        const GroupTotals<3>& totals) {
  const Buffer& grad = rows.operands[ModulatedBackward::kGrad];
  const DType dtype = grad.data ? grad.dtype : rows.operands[ModulatedBackward::kSumGrad].dtype;
  visit_arithmetic(dtype, [&]<class R>() {
    const auto run = modulation.is_centred ? cpu::backward<true, R> : cpu::backward<false, R>;
    run(rows, modulation, totals);
  });
}

}  // namespace fused_ops
