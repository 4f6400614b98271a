#include "ops/common/losses.h"

#include <algorithm>
#include <cmath>

#include "api/partials.h"
#include "core/indexer.h"
#include "shim/device.h"

namespace fused_ops {
namespace {

ShapeRef leading_sizes(const Tensor& tensor) { return tensor.sizes().first(tensor.rank() - 1); }

Tensor dense(Tensor tensor) {
  return tensor.is_contiguous() ? std::move(tensor) : tensor.contiguous_copy(tensor.sizes());
}

// Adds up each of the first rows of `terms` into an element of `totals`.
void add_terms(const Tensor& terms, Tensor& totals) {
  const int64_t count = terms.sizes()[1];
  if (count == 0) return totals.fill(0);
  Loop loop{{terms.view().buffer, totals.view().buffer},
            {{count, {1, 0}}, {totals.numel(), {count, 1}}}};
  simplify(loop.axes);
  on_device(terms.device(), [&](auto backend) { add_partials(backend, loop, 1); });
}

}  // namespace

Targets::Targets(const Checks& checks, Tensor target, const char* model_name, const Tensor& model,
                 const LossOptions& options)
    : tensor_(std::move(target)) {
  const auto [ignore_index, label_smoothing, softcap, z_loss, temperature] = options;
  if (temperature && !(*temperature >= 1e-6 && *temperature <= 1e6)) {
    checks.fail("temperature must be in [1e-06, 1e+06], but got ", *temperature);
  }
  if (!(label_smoothing >= 0 && label_smoothing <= 1)) {
    checks.fail("label_smoothing must be in [0, 1], but got ", label_smoothing);
  }
  if (softcap && !(*softcap >= 1e-18 && *softcap <= 1e18)) {
    checks.fail("softcap must be in [1e-18, 1e18], but got ", *softcap);
  }
  if (!(z_loss >= 0 && std::isfinite(z_loss))) {
    checks.fail("z_loss must be finite and not negative, but got ", z_loss);
  }
  checks.integer("target", tensor_);
  checks.same_device("target", tensor_, model_name, model.device());
  if (!std::ranges::equal(sizes(), leading_sizes(model))) {
    checks.fail("target must have shape ", describe(leading_sizes(model)), ", as ", model_name,
                " without its last dimension, but got ", describe(sizes()));
  }
  tensor_ = dense(std::move(tensor_).to(DType::kInt64));
  loss_ = {reinterpret_cast<const int64_t*>(tensor_.view().buffer.data),
           ignore_index,
           label_smoothing,
           softcap.value_or(0),
           z_loss,
           temperature.value_or(0)};
}

void Targets::check_range(const Checks& checks, int64_t classes) const {
  if (!tensor_.device().is_cpu()) return;
  for (const int64_t target : std::span(loss_.targets, tensor_.numel())) {
    if (target != loss_.ignore_index && (target < 0 || target >= classes)) {
      checks.fail<std::out_of_range>("target must be in [0, ", classes - 1, "] or be ",
                                     loss_.ignore_index, ", but got ", target);
    }
  }
}

Loss Targets::loss(int64_t first) const {
  Loss from_there = loss_;
  from_there.targets += first;
  return from_there;
}

Loop numbered_rows(Tensor& rows, const View& result) {
  Shape column(rows.sizes().begin(), rows.sizes().end());
  column.back() = 1;
  const Shape order = dense_strides(column, {});
  const auto walk = [&] {
    return make_rows(rows.sizes(), {rows.view(), View{{}, column, order}, result}, /*leader=*/0);
  };
  if (const Loop loop = walk(); loop.axes.size() <= 1 + kMaxIndexedAxes) return loop;
  rows = rows.contiguous_copy(rows.sizes());
  return walk();
}

RowFactors row_factors(const Checks& checks, Tensor& factors, const Tensor& model) {
  checks.gradient(factors, factors.rank() ? leading_sizes(model) : ShapeRef{}, model.device());
  factors = dense(std::move(factors).to(arithmetic_type(model.dtype())));
  return {factors.view().buffer.data, factors.rank() > 0};
}

Tensor empty_in_arithmetic(const Tensor& model, int64_t rows, int64_t columns) {
  const auto type = ScalarType::of(arithmetic_type(model.dtype()));
  return Tensor::empty(Shape{rows, columns}, type, model.device());
}

std::tuple<Tensor, Tensor> reduce_terms(const Tensor& terms, ShapeRef sizes, Reduction reduction) {
  const auto empty = [&](ShapeRef shape) {
    return Tensor::empty(shape, terms.scalar_type(), terms.device());
  };
  Tensor totals = empty(Shape{reduction == Reduction::kMean ? 2 : 0});
  if (reduction == Reduction::kNone) {
    return {terms.alias(sizes, dense_strides(sizes, {})).contiguous_copy(sizes), std::move(totals)};
  }
  Tensor result = empty({});
  add_terms(terms, reduction == Reduction::kMean ? totals : result);
  if (reduction == Reduction::kMean) {
    aten_div(totals.alias({}, {}), totals.alias({}, {}, /*offset=*/1), result);
  }
  return {std::move(result), std::move(totals)};
}

}  // namespace fused_ops
