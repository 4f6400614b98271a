// linear_act and mlp. Off Hopper, an activation is a gate whose value is a row of ones.
#include "api/mlp.h"

#include "api/gated.h"
#include "api/partials.h"
#include "ops/common/projections.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// A matrix of ones with the shape of `model`. All its rows are one, which stays in the cache.
Tensor ones_like(const Tensor& model) {
  Tensor row = empty_matrix(model, 1, model.sizes()[1]);
  row.fill(1);
  return row.alias(model.sizes(), Shape{0, 1});
}

LinearPlan plan_for(const Tensor& rows, const Tensor& weight, const OptionalTensor& bias) {
  return plan_activated_projection(matrix_of(rows), matrix_of(weight), matrix_of(bias),
                                   hopper_multiprocessors(rows.device()));
}

// Whether cuBLAS should apply the activation. It cannot also give the activation's input.
bool suits_cublas(const Tensor& rows, const Layer& layer, Text activation) {
  return !rows.device().is_cpu() && is_half(rows.dtype()) && layer.bias && rows.numel() > 0 &&
         activation == "gelu_tanh" && rows.sizes()[0] > kFewRows;
}

// Two matrices: the result, and with `keeps` the activation's input.
std::tuple<Tensor, OptionalTensor> activated(const Checks& checks, const Tensor& x, Layer layer,
                                             std::optional<Layer> out, Text activation,
                                             bool keeps) {
  const int index = check_input(checks, x, activation);
  const int64_t width = layer.check(checks, x, x.sizes().back());
  if (out) out->check(checks, x, width);
  const Tensor rows = as_rows(x);
  const auto empty = [&] { return empty_matrix(x, rows.sizes()[0], width); };
  if (plan_for(rows, layer.weight, layer.bias).is_fused()) {
    Tensor result = empty();
    OptionalTensor projection = keeps ? OptionalTensor(empty()) : std::nullopt;
    on_gpu(x.device(), [&](auto gpu) {
      fused_activated_projection(
          gpu, {index, matrix_of(rows), matrix_of(layer.weight), matrix_of(layer.bias),
                matrix_of(result), matrix_of(projection)});
    });
    return {std::move(result), std::move(projection)};
  }
  if (!keeps && width > 0 && suits_cublas(rows, layer, activation)) {
    return {aten_linear_gelu(rows, transposed(layer.weight), *layer.bias), std::nullopt};
  }
  Tensor projection = project(rows, layer.weight, layer.bias);
  Tensor result = keeps ? empty() : projection.detached();
  if (result.numel() > 0) {
    const Tensor ones = ones_like(result);
    const Loop loop = loop_over({matrix_of(projection), matrix_of(ones), matrix_of(result)});
    on_device(x.device(), [&](auto backend) { gated_forward(backend, loop, {index}); });
  }
  return {std::move(result), keeps ? OptionalTensor(std::move(projection)) : std::nullopt};
}

std::tuple<Tensor, OptionalTensor> run(const Tensor& x, Layer layer, std::optional<Layer> out,
                                       Text activation, bool keeps) {
  const Checks checks(out ? "mlp" : "linear_act");
  auto [rows, projection] = activated(checks, x, layer, out, activation, keeps);
  if (out) rows = project(rows, out->weight, out->bias);
  Shape sizes(x.sizes().begin(), x.sizes().end());
  sizes.back() = rows.sizes()[1];
  return {rows.alias(sizes, dense_strides(sizes, {})), std::move(projection)};
}

Tensor linear_act(Tensor x, Tensor weight, OptionalTensor bias, Text activation) {
  return std::get<0>(run(x, {"", weight, bias}, std::nullopt, activation, /*keeps=*/false));
}

// The training forms also return the activation's input, as a matrix.
std::tuple<Tensor, Tensor> linear_act_training(Tensor x, Tensor weight, OptionalTensor bias,
                                               Text activation) {
  auto [result, projection] = run(x, {"", weight, bias}, std::nullopt, activation, /*keeps=*/true);
  return {std::move(result), std::move(*projection)};
}

Tensor mlp(Tensor x, Tensor weight, Tensor out_weight, Text activation, OptionalTensor bias,
           OptionalTensor out_bias) {
  return std::get<0>(
      run(x, {"", weight, bias}, Layer{"out_", out_weight, out_bias}, activation, /*keeps=*/false));
}

std::tuple<Tensor, Tensor> mlp_training(Tensor x, Tensor weight, Tensor out_weight, Text activation,
                                        OptionalTensor bias, OptionalTensor out_bias) {
  auto [result, projection] =
      run(x, {"", weight, bias}, Layer{"out_", out_weight, out_bias}, activation, /*keeps=*/true);
  return {std::move(result), std::move(*projection)};
}

LinearPlan backward_plan_for(const Tensor& grad, const Tensor& out_weight) {
  return plan_gate_gradients(matrix_of(grad), matrix_of(out_weight),
                             hopper_multiprocessors(grad.device()), /*takes_columns=*/true);
}

// The gradient of the activation's input, the activation's result, and the former's column sums.
// With `out_weight`, `grad` is that of the layer after the activation.
std::tuple<Tensor, Tensor, Tensor> activation_backward(Tensor grad, OptionalTensor out_weight,
                                                       Tensor projection, Text activation,
                                                       bool needs_activated, bool needs_sums) {
  const Checks checks("_activation_backward");
  const int index = activation_index(checks, activation);
  checks.floating("projection", projection);
  if (projection.rank() != 2 || grad.rank() != 2) {
    checks.fail("projection and grad must be matrices");
  }
  const int64_t rows = projection.sizes()[0], width = projection.sizes()[1];
  const int64_t outputs =
      out_weight ? Layer{"out_", *out_weight, {}}.check(checks, projection, width) : width;
  checks.like_x("grad", grad, projection);
  checks.shape("grad", grad, Shape{rows, outputs});
  const auto vector = [&](int64_t size) {
    return Tensor::empty(Shape{size}, projection.scalar_type(), projection.device());
  };
  const auto matrix = [&] { return empty_matrix(projection, rows, width); };
  Tensor sums = vector(needs_sums ? width : 0);
  if (projection.numel() == 0) {
    sums.fill(0);
    return {matrix(), needs_activated ? matrix() : vector(0), std::move(sums)};
  }

  if (out_weight) grad = with_dense_rows(std::move(grad));
  const bool is_fused = out_weight && suits_tma(matrix_of(projection)) &&
                        backward_plan_for(grad, *out_weight).is_fused();
  const bool owns_grad = out_weight && !is_fused;
  if (owns_grad) grad = product_of(grad, *out_weight);
  Tensor projection_grad = matrix();
  // The activation's result takes its own gradient's place, which spares a tensor.
  Tensor result = !needs_activated ? vector(0) : owns_grad ? grad.detached() : matrix();
  OptionalTensor strips;
  if (needs_sums) {
    const Shape sizes =
        is_fused ? Shape{fused_strip_count(rows), width} : Shape{strip_count(rows), 2 * width};
    strips = Tensor::empty(sizes, ScalarType::of(arithmetic_type(projection.dtype())),
                           projection.device());
  }
  const Matrix result_matrix = needs_activated ? matrix_of(result) : Matrix{};
  const OptionalTensor ones = is_fused ? std::nullopt : OptionalTensor(ones_like(projection));
  on_device(projection.device(), [&](auto backend) {
    if constexpr (std::is_same_v<decltype(backend), Gpu>) {
      if (is_fused) {
        fused_activation_gradients(backend, matrix_of(grad), matrix_of(*out_weight),
                                   {index, matrix_of(projection), matrix_of(projection_grad),
                                    result_matrix, matrix_of(strips)});
      }
    }
    if (!is_fused) {
      const Matrix unwanted{.rows = rows, .columns = width, .column_stride = 0};
      gate_gradients(backend, matrix_of(grad),
                     {index,
                      {matrix_of(projection), matrix_of(ones)},
                      {matrix_of(projection_grad), unwanted},
                      result_matrix,
                      split_columns(matrix_of(strips), GatePart::kFirst)});
    }
    if (!strips) return;
    const Tensor own = columns_of(*strips, 0, width);
    add_partials(backend, make_loop(own.sizes(), {own.view(), sums.view()}, /*leader=*/0), 1);
  });
  return {std::move(projection_grad), std::move(result), std::move(sums)};
}

// Why the forward and the backward would not be fused. Each is empty if it would.
std::tuple<std::string, std::string> mlp_obstacles(Tensor x, Tensor weight, OptionalTensor bias,
                                                   OptionalTensor out_weight) {
  const Checks checks("explain");
  checks.has_dimensions("x", x);
  const int64_t width = Layer{"", weight, bias}.check(checks, x, x.sizes().back());
  const Tensor rows = as_rows(x);
  const char* const forward = plan_for(rows, weight, bias).obstacle;
  if (!out_weight) return {forward, "only mlp has a product to fuse there"};
  const int64_t outputs = Layer{"out_", *out_weight, {}}.check(checks, x, width);
  return {forward,
          backward_plan_for(empty_matrix(x, rows.sizes()[0], outputs), *out_weight).obstacle};
}

constexpr Binding kBindings[] = {
    {"linear_act(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor",
     boxed<linear_act>},
    {"mlp(Tensor x, Tensor weight, Tensor out_weight, str activation, Tensor? bias=None, "
     "Tensor? out_bias=None) -> Tensor",
     boxed<mlp>},
    {"_linear_act_training(Tensor x, Tensor weight, Tensor? bias, str activation) "
     "-> (Tensor, Tensor)",
     boxed<linear_act_training>},
    {"_mlp_training(Tensor x, Tensor weight, Tensor out_weight, str activation, Tensor? bias, "
     "Tensor? out_bias) -> (Tensor, Tensor)",
     boxed<mlp_training>},
    {"_activation_backward(Tensor grad, Tensor? out_weight, Tensor projection, str activation, "
     "bool needs_activated, bool needs_sums) -> (Tensor, Tensor, Tensor)",
     boxed<activation_backward>},
    {"_mlp_obstacles(Tensor x, Tensor weight, Tensor? bias, Tensor? out_weight) -> (str, str)",
     boxed<mlp_obstacles>},
};

}  // namespace

extern constinit const Family kMlp = kBindings;

}  // namespace fused_ops::ops
