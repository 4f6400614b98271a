// The linear operators' forward.
#include "kernels/linear.h"

#include <utility>

#include "kernels/gated.h"
#include "ops/ops.h"
#include "ops/projections.h"

namespace fused_ops::ops {
namespace {

int check_input(const Checks& checks, const Tensor& x, Text activation) {
  const int index = activation_index(checks, activation);
  checks.floating("x", x);
  checks.has_dimensions("x", x);
  return index;
}

// With `keeps`, `projections` is left holding gate and value, as matrices.
template <class Projections>
Tensor gated_product(const Tensor& x, Projections& projections, int activation, bool keeps) {
  const Tensor rows = as_rows(x);
  const LinearPlan plan =
      plan_projection(matrix_of(rows), projections.weights(), projections.biases(),
                      projections.is_interleaved(), hopper_multiprocessors(x.device()));
  Tensor result = empty_rows(x, projections.width());
  const GateAndValue kept = keeps || !plan.is_fused() ? projections.allocate(rows) : GateAndValue{};
  if (result.numel() == 0) return result;

  const Matrix product = matrix_of(result);
  if (!plan.is_fused()) projections.compute(rows);
  on_device(x.device(), [&](auto backend) {
    if constexpr (std::is_same_v<decltype(backend), Gpu>) {
      if (plan.is_fused()) {
        return fused_projection(backend, plan.tile,
                                {activation, matrix_of(rows), projections.weights(),
                                 projections.biases(), product, kept});
      }
    }
    gated_forward(backend, loop_over({kept.gate, kept.value, product}), {activation});
  });
  return result;
}

// These return the result, then the projections, which hold values if it `keeps` them.
std::tuple<Tensor, OptionalTensor> run_packed(const Tensor& x, Layer layer, Text activation,
                                              Text gate, bool keeps) {
  const Checks checks("linear_glu");
  const int index = check_input(checks, x, activation);
  PackedProjection projection(checks, x, layer, gate);
  Tensor result = gated_product(x, projection, index, keeps);
  return {std::move(result), std::move(projection.packed)};
}

// Without `out`, the result is the product.
std::tuple<Tensor, OptionalTensor, OptionalTensor> run_separate(const Tensor& x, Layer gate,
                                                                Layer value,
                                                                std::optional<Layer> out,
                                                                Text activation, bool keeps) {
  const Checks checks(out ? "gated_mlp" : "linear_act_mul");
  const int index = check_input(checks, x, activation);
  SeparateProjections both(checks, x, gate, value);
  const int64_t outputs = out ? out->check(checks, x, both.width()) : 0;
  Tensor result = gated_product(x, both, index, keeps);
  if (!keeps) both.gate.reset(), both.value.reset();
  if (out) {
    const Tensor product = std::exchange(result, empty_rows(x, outputs));
    aten_linear(as_rows(product), out->weight, out->bias, as_rows(result));
  }
  return {std::move(result), std::move(both.gate), std::move(both.value)};
}

}  // namespace

Tensor linear_glu(Tensor x, Tensor weight, OptionalTensor bias, Text activation, Text gate) {
  return std::get<0>(run_packed(x, {"", weight, bias}, activation, gate, /*keeps=*/false));
}

std::tuple<Tensor, Tensor> linear_glu_training(Tensor x, Tensor weight, OptionalTensor bias,
                                               Text activation, Text gate) {
  auto [result, packed] = run_packed(x, {"", weight, bias}, activation, gate, /*keeps=*/true);
  return {std::move(result), std::move(*packed)};
}

Tensor linear_act_mul(Tensor x, Tensor gate_weight, Tensor value_weight, OptionalTensor gate_bias,
                      OptionalTensor value_bias, Text activation) {
  return std::get<0>(run_separate(x, {"gate_", gate_weight, gate_bias},
                                  {"value_", value_weight, value_bias}, std::nullopt, activation,
                                  /*keeps=*/false));
}

ThreeTensors linear_act_mul_training(Tensor x, Tensor gate_weight, Tensor value_weight,
                                     OptionalTensor gate_bias, OptionalTensor value_bias,
                                     Text activation) {
  auto [result, gate, value] =
      run_separate(x, {"gate_", gate_weight, gate_bias}, {"value_", value_weight, value_bias},
                   std::nullopt, activation, /*keeps=*/true);
  return {std::move(result), std::move(*gate), std::move(*value)};
}

Tensor gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight,
                 Text activation, OptionalTensor gate_bias, OptionalTensor value_bias,
                 OptionalTensor out_bias) {
  return std::get<0>(
      run_separate(x, {"gate_", gate_weight, gate_bias}, {"value_", value_weight, value_bias},
                   Layer{"out_", out_weight, out_bias}, activation, /*keeps=*/false));
}

ThreeTensors gated_mlp_training(Tensor x, Tensor gate_weight, Tensor value_weight,
                                Tensor out_weight, Text activation, OptionalTensor gate_bias,
                                OptionalTensor value_bias, OptionalTensor out_bias) {
  auto [result, gate, value] =
      run_separate(x, {"gate_", gate_weight, gate_bias}, {"value_", value_weight, value_bias},
                   Layer{"out_", out_weight, out_bias}, activation, /*keeps=*/true);
  return {std::move(result), std::move(*gate), std::move(*value)};
}

std::string projection_obstacle(Tensor x, Tensor gate_weight, Tensor value_weight,
                                OptionalTensor gate_bias, OptionalTensor value_bias,
                                bool interleaved) {
  const Checks checks("explain");
  checks.has_dimensions("x", x);
  const SeparateProjections both(checks, x, {"gate_", gate_weight, gate_bias},
                                 {"value_", value_weight, value_bias});
  return plan_projection(matrix_of(as_rows(x)), both.weights(), both.biases(), interleaved,
                         hopper_multiprocessors(x.device()))
      .obstacle;
}

}  // namespace fused_ops::ops
