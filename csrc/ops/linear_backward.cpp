// The part of the linear operators' backward that is no plain product.
#include "ops/linear_backward.h"

#include <algorithm>

#include "api/gated.h"
#include "api/linear.h"
#include "api/partials.h"
#include "ops/common/low_rank.h"
#include "ops/common/projections.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

void check_matrix(const Checks& checks, const char* name, const Tensor& tensor, const Shape& sizes,
                  const Tensor& gate) {
  if (std::ranges::equal(tensor.sizes(), sizes) && tensor.dtype() == gate.dtype() &&
      tensor.device() == gate.device()) {
    return;
  }
  checks.fail(name, " must have shape ", describe(sizes), " and gate's dtype and device");
}

void check_arguments(const Checks& checks, const Tensor& grad, const OptionalTensor& out_weight,
                     const Tensor& gate, const Tensor& value) {
  checks.floating("gate", gate);
  if (gate.rank() != 2 || grad.rank() != 2) checks.fail("gate and grad must be matrices");
  const int64_t rows = gate.sizes()[0], width = gate.sizes()[1];
  const int64_t outputs = out_weight ? grad.sizes()[1] : width;
  check_matrix(checks, "value", value, {rows, width}, gate);
  check_matrix(checks, "grad", grad, {rows, outputs}, gate);
  if (out_weight) check_matrix(checks, "out_weight", *out_weight, {outputs, width}, gate);
}

LinearPlan plan_for(const Tensor& grad, const Tensor& out_weight) {
  return plan_gate_gradients(matrix_of(grad), matrix_of(out_weight),
                             hopper_multiprocessors(grad.device()));
}

template <class Backend>
void separate_gate_gradients(Backend backend, const Matrix& product_grad, const GateGradients& g) {
  if (g.product || g.strip_sums.gate) return gate_gradients(backend, product_grad, g);
  const auto& [gate, value] = g.projections;
  gated_backward(backend, loop_over({gate, value, product_grad, g.grads.gate, g.grads.value}),
                 {g.activation});
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> gate_backward(Tensor grad, const OptionalTensor& out_weight,
                                                 const Tensor& gate, const Tensor& value,
                                                 Text activation, Text packing, bool needs_product,
                                                 bool needs_sums, const OptionalTensor& low_grad,
                                                 const OptionalTensor& down) {
  const Checks checks("_gated_linear_backward");
  const int index = activation_index(checks, activation);
  const GatePart part = gate_part(checks, packing);
  check_arguments(checks, grad, out_weight, gate, value);
  const int64_t rows = gate.sizes()[0], width = gate.sizes()[1];
  const auto vector = [&](int64_t size) {
    return Tensor::empty(Shape{size}, gate.scalar_type(), gate.device());
  };

  Tensor grads = empty_rows(gate, 2 * width);
  Tensor sums = vector(needs_sums ? 2 * width : 0);
  if (gate.numel() == 0) {
    sums.fill(0);
    return {std::move(grads), needs_product ? empty_rows(gate, width) : vector(0), std::move(sums)};
  }

  if (out_weight) grad = with_dense_rows(std::move(grad));
  const GateAndValue projections{matrix_of(gate), matrix_of(value)};
  const bool fused = out_weight && part != GatePart::kEven && suits_tma(projections.gate) &&
                     suits_tma(projections.value) && plan_for(grad, *out_weight).is_fused() &&
                     (!down || (suits_tma(matrix_of(low_grad)) && suits_tma(matrix_of(down))));
  const bool stores_product_grad = out_weight && !fused;
  if (stores_product_grad && down) {
    const Product base{grad, transposed(*out_weight)};
    grad = sum_products({&base, 1}, {*low_grad, transposed(*down)}, std::nullopt);
  } else if (stores_product_grad) {
    grad = product_of(grad, *out_weight);
  }
  // The product takes its own gradient's place, which spares a tensor.
  Tensor product = !needs_product        ? vector(0)
                   : stores_product_grad ? grad.detached()
                                         : empty_rows(gate, width);

  OptionalTensor strips;
  if (needs_sums) {
    strips = Tensor::empty(Shape{fused ? fused_strip_count(rows) : strip_count(rows), 2 * width},
                           ScalarType::of(arithmetic_type(gate.dtype())), gate.device());
  }
  const GateGradients gradients{index, projections, split_columns(matrix_of(grads), part),
                                needs_product ? matrix_of(product) : Matrix{},
                                split_columns(matrix_of(strips), part)};
  const LastLayerGradient last{matrix_of(grad), matrix_of(out_weight), matrix_of(low_grad),
                               matrix_of(down)};
  on_device(gate.device(), [&](auto backend) {
    if constexpr (std::is_same_v<decltype(backend), Gpu>) {
      if (fused) fused_gate_gradients(backend, last, gradients);
    }
    if (!fused) separate_gate_gradients(backend, matrix_of(grad), gradients);
    if (!strips) return;
    add_partials(backend, make_loop(strips->sizes(), {strips->view(), sums.view()}, /*leader=*/0),
                 1);
  });
  return {std::move(grads), std::move(product), std::move(sums)};
}

namespace {

std::tuple<Tensor, Tensor, Tensor> gated_linear_backward(Tensor grad, OptionalTensor out_weight,
                                                         Tensor gate, Tensor value, Text activation,
                                                         Text packing, bool needs_product,
                                                         bool needs_sums) {
  return gate_backward(std::move(grad), out_weight, gate, value, activation, packing, needs_product,
                       needs_sums);
}

std::string backward_obstacle(Tensor grad, Tensor out_weight) {
  if (grad.rank() != 2 || out_weight.rank() != 2) {
    Checks("_backward_obstacle").fail("grad and out_weight must be matrices");
  }
  return plan_for(grad, out_weight).obstacle;
}

constexpr Binding kBindings[] = {
    {"_gated_linear_backward(Tensor grad, Tensor? out_weight, Tensor gate, Tensor value, str "
     "activation, str packing, bool needs_product, bool needs_sums) -> (Tensor, Tensor, Tensor)",
     boxed<gated_linear_backward>},
    {"_backward_obstacle(Tensor grad, Tensor out_weight) -> str", boxed<backward_obstacle>},
};

}  // namespace

extern constinit const Family kLinearBackward = kBindings;

}  // namespace fused_ops::ops
