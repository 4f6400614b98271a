#include "api/gated_norm.h"

#include "ops/common/gate_options.h"
#include "ops/norms.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

NormParameters checked(const Checks& checks, const Tensor& x, const Tensor& gate,
                       OptionalTensor weight, double eps) {
  checks.rows("x", x);
  checks.floating("gate", gate);
  checks.same_device("gate", gate, "x", x.device());
  checks.shape("gate", gate, x.sizes());
  return {checks, x.sizes(), x.device(),  x.dtype(), /*is_centred=*/false, std::move(weight),
          {},     eps,       /*offset=*/0};
}

Tensor gated_rms_norm(Tensor x, Tensor gate, OptionalTensor weight, double eps, Text activation) {
  const Checks checks("gated_rms_norm");
  const NormParameters parameters = checked(checks, x, gate, std::move(weight), eps);
  const int index = activation_index(checks, activation);
  Tensor result = Tensor::empty_like(x);
  if (result.numel() == 0) return result;
  gate = parameters.converted(std::move(gate));
  const Loop rows = indexable_rows(result.sizes(), result.view().strides, {&x, &gate}, [&] {
    return make_rows(result.sizes(), {x.view(), gate.view(), result.view()}, /*leader=*/2);
  });
  on_device(x.device(),
            [&](auto backend) { gated_norm_forward(backend, rows, parameters.norm(), index); });
  return result;
}

// Returns the gradients of x, the gate and the weight. One that is not needed has no elements.
std::tuple<Tensor, Tensor, Tensor> gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate,
                                                           OptionalTensor weight, double eps,
                                                           Text activation, bool needs_x,
                                                           bool needs_gate, bool needs_weight) {
  const Checks checks("_gated_rms_norm_backward");
  const NormParameters parameters = checked(checks, x, gate, std::move(weight), eps);
  const int index = activation_index(checks, activation);
  checks.gradient(grad, x.sizes(), x.device());
  const DType gate_type = gate.dtype();
  grad = std::move(grad).to(x.dtype()), gate = parameters.converted(std::move(gate));
  const Shape sizes(x.sizes().begin(), x.sizes().end()), strides = dense_strides(sizes, {x.view()});
  const auto like_x = [&](ScalarType type, bool needed) {
    return needed ? Tensor::empty(sizes, strides, type, x.device())
                  : Tensor::empty(Shape{0}, type, x.device());
  };
  Tensor x_grad = like_x(x.scalar_type(), needs_x);
  Tensor gate_grad = like_x(gate.scalar_type(), needs_gate);
  Tensor weight_grad = parameters.empty_gradient(0, needs_weight, x);
  if (x.numel() == 0) {
    weight_grad.fill(0);
  } else {
    const Loop rows = indexable_rows(sizes, strides, {&x, &gate, &grad}, [&] {
      return make_rows(
          sizes,
          {x.view(), gate.view(), grad.view(), x_grad.view_or_none(), gate_grad.view_or_none()},
          /*leader=*/0);
    });
    on_device(x.device(), [&](auto backend) {
      gated_norm_backward(backend, rows, parameters.norm(), index,
                          weight_grad.view_or_none().buffer);
    });
  }
  return {std::move(x_grad), std::move(gate_grad).to(gate_type),
          parameters.finish_gradient(0, std::move(weight_grad))};
}

constexpr Binding kBindings[] = {
    {"gated_rms_norm(Tensor x, Tensor gate, Tensor? weight, float eps=1e-6, "
     "str activation=\"silu\") -> Tensor",
     boxed<gated_rms_norm>},
    {"_gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor? weight, float eps, "
     "str activation, bool needs_x, bool needs_gate, bool needs_weight) -> (Tensor, Tensor, "
     "Tensor)",
     boxed<gated_rms_norm_backward>},
};

}  // namespace

extern constinit const Family kGatedNorm = kBindings;

}  // namespace fused_ops::ops
