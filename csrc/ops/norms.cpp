#include "ops/norms.h"

#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

void run_forward(const NormParameters& parameters, Tensor x, OptionalTensor residual,
                 const Tensor& result, const View& sum = {}) {
  if (result.numel() == 0) return;
  const ShapeRef sizes = result.sizes();
  const Loop rows =
      indexable_rows(sizes, result.view().strides, {&x, residual ? &*residual : nullptr}, [&] {
        return make_rows(sizes, {x.view(), view_of(residual), result.view(), sum}, /*leader=*/2);
      });
  on_device(result.device(), [&](auto backend) { norm_forward(backend, rows, parameters.norm()); });
}

}  // namespace

Tensor normalize(const NormParameters& parameters, Tensor x, DType dtype) {
  const Shape strides = dense_strides(x.sizes(), {x.view()});
  Tensor result =
      Tensor::empty(x.sizes(), strides, ScalarType::of(parameters.readable(dtype)), x.device());
  run_forward(parameters, parameters.converted(std::move(x)), {}, result);
  return std::move(result).to(dtype);
}

std::tuple<Tensor, Tensor, Tensor> norm_gradients(Tensor grad, OptionalTensor sum_grad, Tensor x,
                                                  OptionalTensor weight, OptionalTensor bias,
                                                  double eps, double offset, bool is_centred,
                                                  bool needs_x, bool needs_weight,
                                                  bool needs_bias) {
  const Checks checks("_norm_backward");
  checks.rows("x", x);
  checks.gradient(grad, x.sizes(), x.device());
  if (sum_grad) checks.gradient(*sum_grad, x.sizes(), x.device());
  if (is_centred ? sum_grad.has_value() : bias.has_value()) {
    checks.fail("a layer norm has no sum, and an RMS norm no bias");
  }
  const DType dtype = x.dtype();
  if (is_centred || sum_grad) grad = std::move(grad).to(dtype);
  if (sum_grad) sum_grad = std::move(*sum_grad).to(dtype);
  const NormParameters parameters(checks, x.sizes(), x.device(), promote(dtype, grad.dtype()),
                                  is_centred, std::move(weight), std::move(bias), eps, offset);
  x = parameters.converted(std::move(x));
  grad = parameters.converted(std::move(grad));

  Tensor x_grad =
      needs_x ? Tensor::empty_like(x) : Tensor::empty(Shape{0}, x.scalar_type(), x.device());
  Tensor weight_grad = parameters.empty_gradient(0, needs_weight, x);
  Tensor bias_grad = parameters.empty_gradient(1, needs_bias, x);
  if (x.numel() == 0) {
    weight_grad.fill(0);
    bias_grad.fill(0);
  } else {
    const Shape sizes(x.sizes().begin(), x.sizes().end());
    const Loop rows = indexable_rows(
        sizes, dense_strides(sizes, {x.view()}), {&x, &grad, sum_grad ? &*sum_grad : nullptr}, [&] {
          return make_rows(sizes, {x.view(), grad.view(), view_of(sum_grad), x_grad.view_or_none()},
                           /*leader=*/0);
        });
    on_device(x.device(), [&](auto backend) {
      norm_backward(backend, rows, parameters.norm(), weight_grad.view_or_none().buffer,
                    bias_grad.view_or_none().buffer);
    });
  }
  return {std::move(x_grad).to(dtype), parameters.finish_gradient(0, std::move(weight_grad)),
          parameters.finish_gradient(1, std::move(bias_grad))};
}

namespace {

Tensor rms_norm(Tensor x, OptionalTensor weight, double eps, double offset,
                std::optional<ScalarType> type) {
  const Checks checks("rms_norm");
  checks.rows("x", x);
  if (type) checks.floating("dtype", *type);
  const DType dtype = type ? type->dtype() : x.dtype();
  const NormParameters parameters(checks, x.sizes(), x.device(), promote(x.dtype(), dtype),
                                  /*is_centred=*/false, std::move(weight), {}, eps, offset);
  return normalize(parameters, std::move(x), dtype);
}

// The result, and a copy of x for the backward, which the same pass over x writes.
std::tuple<Tensor, Tensor> rms_norm_and_copy(Tensor x, OptionalTensor weight, double eps,
                                             double offset) {
  const Checks checks("rms_norm");
  checks.rows("x", x);
  const NormParameters parameters(checks, x.sizes(), x.device(), x.dtype(), /*is_centred=*/false,
                                  std::move(weight), {}, eps, offset);
  Tensor result = Tensor::empty_like(x), copy = Tensor::empty_like(x);
  run_forward(parameters, std::move(x), {}, result, copy.view());
  return {std::move(result), std::move(copy)};
}

Tensor layer_norm(Tensor x, OptionalTensor weight, OptionalTensor bias, double eps) {
  const Checks checks("layer_norm");
  checks.rows("x", x);
  const DType dtype = x.dtype();
  const NormParameters parameters(checks, x.sizes(), x.device(), dtype, /*is_centred=*/true,
                                  std::move(weight), std::move(bias), eps, /*offset=*/0);
  return normalize(parameters, std::move(x), dtype);
}

std::tuple<Tensor, Tensor> add_rms_norm(Tensor x, Tensor residual, OptionalTensor weight,
                                        double eps, double offset) {
  const Checks checks("add_rms_norm");
  checks.rows("x", x);
  checks.rows("residual", residual);
  checks.same_device("residual", residual, "x", x.device());
  const Combined both = combine(checks, "x", x, "residual", residual);
  const NormParameters parameters(checks, both.sizes, both.device, both.promoted,
                                  /*is_centred=*/false, std::move(weight), {}, eps, offset);
  Tensor result = both.empty(both.promoted), sum = both.empty(both.promoted);
  run_forward(parameters, parameters.converted(std::move(x)),
              parameters.converted(std::move(residual)), result, sum.view());
  return {std::move(result), std::move(sum)};
}

constexpr Binding kBindings[] = {
    {"rms_norm(Tensor x, Tensor? weight, float eps=1e-6, float offset=0.0, ScalarType? dtype=None) "
     "-> Tensor",
     boxed<rms_norm>},
    {"add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps=1e-6, float offset=0.0) "
     "-> (Tensor, Tensor)",
     boxed<add_rms_norm>},
    {"layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-5) -> Tensor",
     boxed<layer_norm>},
    {"_rms_norm_training(Tensor x, Tensor? weight, float eps, float offset) -> (Tensor, Tensor)",
     boxed<rms_norm_and_copy>},
    {"_norm_backward(Tensor grad, Tensor? sum_grad, Tensor x, Tensor? weight, Tensor? bias, "
     "float eps, float offset, bool is_centred, bool needs_x, bool needs_weight, bool needs_bias) "
     "-> (Tensor, Tensor, Tensor)",
     boxed<norm_gradients>},
};

}  // namespace

extern constinit const Family kNorms = kBindings;

}  // namespace fused_ops::ops
