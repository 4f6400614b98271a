#include "ops/common/losses.h"

#include "ops/common/matrices.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// The loss, each row's slopes if `kTrains`, and for a mean the sums of the losses and the counts.
template <bool kTrains>
std::tuple<Tensor, Tensor, Tensor> run(Tensor logits, Tensor target, int64_t ignore_index,
                                       Text reduction_name, double label_smoothing,
                                       std::optional<double> softcap, double z_loss) {
  const Checks checks("cross_entropy");
  checks.rows("logits", logits);
  const Reduction reduction = checks.reduction(reduction_name);
  const Targets targets(checks, std::move(target), "logits", logits,
                        {ignore_index, label_smoothing, softcap, z_loss});
  const int64_t classes = logits.sizes().back(), count = element_count(targets.sizes());
  if (classes == 0) checks.fail("logits must have at least one class, but got 0");
  targets.check_range(checks, classes);

  const Tensor terms = empty_in_arithmetic(logits, 2, count);
  Tensor slopes = empty_in_arithmetic(logits, kTrains ? count : 0, 4);
  if (count > 0) {
    const Loop rows = numbered_rows(logits);
    on_device(logits.device(), [&](auto backend) {
      loss_terms(backend, rows, targets.loss(), matrix_of(terms),
                 slopes.view_or_none().buffer.data);
    });
  }
  auto [loss, totals] = reduce_terms(terms, targets.sizes(), reduction);
  return {std::move(loss), std::move(slopes), std::move(totals)};
}

Tensor cross_entropy(Tensor logits, Tensor target, int64_t ignore_index, Text reduction,
                     double label_smoothing, std::optional<double> softcap, double z_loss) {
  return std::get<0>(run<false>(std::move(logits), std::move(target), ignore_index, reduction,
                                label_smoothing, softcap, z_loss));
}

// Runs kernel(backend, rows) from `input` into a new tensor that is laid out like it.
template <class Kernel>
Tensor map_rows(Tensor input, DType dtype, const Kernel& kernel) {
  const Shape sizes(input.sizes().begin(), input.sizes().end());
  const Shape strides = dense_strides(sizes, {input.view()});
  const char* const given = input.view().buffer.data;
  Tensor result = Tensor::empty(sizes, strides, ScalarType::of(dtype), input.device());
  if (result.numel() == 0) return result;
  Loop rows = numbered_rows(input, result.view());
  const bool is_copied = input.view().buffer.data != given;
  if (is_copied) {
    result = Tensor::empty(sizes, ScalarType::of(dtype), input.device());
    rows = numbered_rows(input, result.view());
  }
  on_device(input.device(), [&](auto backend) { kernel(backend, rows); });
  return is_copied ? result.copy(sizes, strides) : std::move(result);
}

Tensor gradient(Tensor grad, Tensor logits, Tensor target, Tensor slopes,
                std::optional<double> softcap) {
  const Checks checks("_cross_entropy_backward");
  checks.rows("logits", logits);
  const Targets targets(checks, std::move(target), "logits", logits, {0, 0, softcap, 0});
  const RowFactors factors = row_factors(checks, grad, logits);
  checks.gradient(slopes, Shape{element_count(targets.sizes()), 4}, logits.device());
  slopes = std::move(slopes).to(arithmetic_type(logits.dtype()));
  if (const Matrix m = matrix_of(slopes); m.row_stride != 4 || !m.packs_into(4)) {
    slopes = slopes.contiguous_copy(slopes.sizes());
  }
  const DType dtype = logits.dtype();
  return map_rows(std::move(logits), dtype, [&](auto backend, const Loop& rows) {
    loss_gradient(backend, rows, targets.loss(), slopes.view().buffer.data, {factors});
  });
}

Tensor scaled(Tensor x, Tensor factors, std::optional<ScalarType> type) {
  const Checks checks("_scale_rows");
  checks.rows("x", x);
  if (type) checks.floating("dtype", *type);
  const DType dtype = type ? type->dtype() : x.dtype();
  if (arithmetic_type(dtype) != arithmetic_type(x.dtype())) {
    checks.fail("either both dtypes must be float64, or neither");
  }
  const RowFactors of_rows = row_factors(checks, factors, x);
  return map_rows(std::move(x), dtype,
                  [&](auto backend, const Loop& rows) { scale_rows(backend, rows, of_rows); });
}

constexpr Binding kBindings[] = {
    {"cross_entropy(Tensor logits, Tensor target, int ignore_index=-100, str reduction=\"mean\", "
     "float label_smoothing=0.0, float? softcap=None, float z_loss=0.0) -> Tensor",
     boxed<cross_entropy>},
    {"_cross_entropy_training(Tensor logits, Tensor target, int ignore_index, str reduction, "
     "float label_smoothing, float? softcap, float z_loss) -> (Tensor, Tensor, Tensor)",
     boxed<run<true>>},
    {"_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor slopes, "
     "float? softcap) -> Tensor",
     boxed<gradient>},
    {"_scale_rows(Tensor x, Tensor factors, ScalarType? dtype) -> Tensor", boxed<scaled>},
};

}  // namespace

extern constinit const Family kLosses = kBindings;

}  // namespace fused_ops::ops
