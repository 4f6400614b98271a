// The linear operators' forward.
#include "api/linear.h"

#include <algorithm>
#include <utility>

#include "api/gated.h"
#include "ops/common/projections.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

template <class Projections>
LinearPlan plan_for(Device device, const Matrix& x, const Projections& projections,
                    bool interleaved) {
  const GateAndValue weights = projections.weights();
  if (has_few_rows(device, x, {weights.gate, weights.value})) return {"", kFewRowsTile};
  return plan_projection(x, weights, projections.biases(), interleaved,
                         hopper_multiprocessors(device));
}

// With `keeps`, `projections` is left holding gate and value, as matrices.
template <class Projections>
Tensor gated_product(const Tensor& x, Projections& projections, int activation, bool keeps) {
  const Tensor rows = as_rows(x);
  const LinearPlan plan =
      plan_for(x.device(), matrix_of(rows), projections, projections.is_interleaved());
  Tensor result = empty_rows(x, projections.width());
  const GateAndValue kept = keeps || !plan.is_fused() ? projections.allocate(rows) : GateAndValue{};
  if (result.numel() == 0) return result;

  const GatedProjection projection{activation,           matrix_of(rows),   projections.weights(),
                                   projections.biases(), matrix_of(result), kept};
  if (!plan.is_fused()) projections.compute(rows);
  on_device(x.device(), [&](auto backend) {
    if constexpr (std::is_same_v<decltype(backend), Gpu>) {
      if (plan.tile == kFewRowsTile) return few_rows_projection(backend, projection);
      if (plan.is_fused()) return fused_projection(backend, plan.tile, projection);
    }
    gated_forward(backend, loop_over({kept.gate, kept.value, projection.product}), {activation});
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
  if (out) out->check(checks, x, both.width());
  Tensor result = gated_product(x, both, index, keeps);
  if (!keeps) both.gate.reset(), both.value.reset();
  if (out) result = project(result, out->weight, out->bias);
  return {std::move(result), std::move(both.gate), std::move(both.value)};
}

Tensor linear_glu(Tensor x, Tensor weight, OptionalTensor bias, Text activation, Text gate) {
  return std::get<0>(run_packed(x, {"", weight, bias}, activation, gate, /*keeps=*/false));
}

// The training forms also return gate and value as matrices, packed if the weight is.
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

// This is 0 if no padding pays. For training, Python pads the weights, so that autograd follows it.
int64_t width_to_pad_to(const Tensor& x, const Tensor& weight) {
  if (weight.rank() != 2 || weight.sizes()[0] % 8 == 0 || weight.numel() == 0) return 0;
  const int64_t width = weight.sizes()[0], features = weight.sizes()[1];
  const bool pads = !x.device().is_cpu() && is_half(x.dtype()) &&
                    pays_to_pad(x.numel() / features, features, width);
  return pads ? round_up(width, 8) : 0;
}

// Before padding, which could hide a mismatch, and would show in an error's shapes.
void check_mlp(const Tensor& x, Layer gate, Layer value, Layer out, Text activation) {
  const Checks checks("gated_mlp");
  check_input(checks, x, activation);
  out.check(checks, x, SeparateProjections(checks, x, gate, value).width());
}

Tensor gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight,
                 Text activation, OptionalTensor gate_bias, OptionalTensor value_bias,
                 OptionalTensor out_bias) {
  if (const int64_t width = width_to_pad_to(x, gate_weight)) {
    check_mlp(x, {"gate_", gate_weight, gate_bias}, {"value_", value_weight, value_bias},
              {"out_", out_weight, out_bias}, activation);
    gate_weight = padded(gate_weight, 0, width), value_weight = padded(value_weight, 0, width);
    out_weight = padded(out_weight, 1, width);
    if (gate_bias) gate_bias = padded(*gate_bias, 0, width);
    if (value_bias) value_bias = padded(*value_bias, 0, width);
  }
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

// gated_mlp's last step alone, with the same bits.
Tensor gated_mlp_last_layer(Tensor product, Tensor out_weight, OptionalTensor out_bias) {
  const Checks checks("_gated_mlp_last_layer");
  checks.floating("product", product);
  checks.has_dimensions("product", product);
  Layer{"out_", out_weight, out_bias}.check(checks, product, product.sizes().back());
  const bool is_contiguous =
      std::ranges::equal(product.view().strides, dense_strides(product.sizes(), {}));
  if (!is_contiguous) product = product.contiguous_copy(product.sizes());
  return project(product, out_weight, out_bias);
}

// Why the forward would not be fused. Empty if it would.
std::string projection_obstacle(Tensor x, Tensor gate_weight, Tensor value_weight,
                                OptionalTensor gate_bias, OptionalTensor value_bias,
                                bool interleaved) {
  const Checks checks("explain");
  checks.has_dimensions("x", x);
  const SeparateProjections both(checks, x, {"gate_", gate_weight, gate_bias},
                                 {"value_", value_weight, value_bias});
  return plan_for(x.device(), matrix_of(as_rows(x)), both, interleaved).obstacle;
}

constexpr Binding kBindings[] = {
    {R"(linear_glu(Tensor x, Tensor weight, Tensor? bias, str activation,
                   str gate="second") -> Tensor)",
     boxed<linear_glu>},
    {"linear_act_mul(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, Tensor? "
     "value_bias, str activation) -> Tensor",
     boxed<linear_act_mul>},
    {"gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, str "
     "activation, Tensor? gate_bias=None, Tensor? value_bias=None, Tensor? out_bias=None) -> "
     "Tensor",
     boxed<gated_mlp>},
    {"_linear_glu_training(Tensor x, Tensor weight, Tensor? bias, str activation, str gate) -> "
     "(Tensor, Tensor)",
     boxed<linear_glu_training>},
    {"_linear_act_mul_training(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? "
     "gate_bias, Tensor? value_bias, str activation) -> (Tensor, Tensor, Tensor)",
     boxed<linear_act_mul_training>},
    {"_gated_mlp_training(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, "
     "str activation, Tensor? gate_bias, Tensor? value_bias, Tensor? out_bias) -> (Tensor, Tensor, "
     "Tensor)",
     boxed<gated_mlp_training>},
    {"_gated_mlp_last_layer(Tensor product, Tensor out_weight, Tensor? out_bias) -> Tensor",
     boxed<gated_mlp_last_layer>},
    {"_projection_obstacle(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, "
     "Tensor? value_bias, bool interleaved) -> str",
     boxed<projection_obstacle>},
};

}  // namespace

extern constinit const Family kLinear = kBindings;

}  // namespace fused_ops::ops
