// The backward of linear layers with low-rank adapters. docs/lora.md has the steps.
#include <algorithm>

#include "ops/common/adapters.h"
#include "ops/linear_backward.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

const Checks kChecks("_lora_backward");

// The backward of layers that share an input. The constructor takes the first step, through `b`.
class GroupBackward {
 public:
  // `grads` belong to the layers' results.
  GroupBackward(const Tensors& grads, Adapters adapters, OptionalTensors masks, const Tensor& low,
                int64_t inputs, bool trains_b)
      : adapters_(std::move(adapters)), masks_(std::move(masks)), inputs_(inputs) {
    kChecks.floating("low", low);
    kChecks.has_dimensions("low", low);
    adapters_.check(kChecks, low, inputs);
    rows_ = low.sizes()[0];
    kChecks.shape("low", low, Shape{rows_, adapters_.total_rank()});
    check_masks(kChecks, masks_, adapters_.a.size(), rows_, inputs, low);
    if (grads.size() != adapters_.counts.size()) kChecks.fail("each layer must have a gradient");
    for (const Tensor& grad : grads) {
      kChecks.has_dimensions("grad", grad);
      grads_.push_back(as_rows(grad));
    }
    low_grad = empty_rows(low, low.sizes()[1]), down = empty_matrix(low, low.sizes()[1], inputs);
    through_b(low, trains_b);
  }

  Tensors a_gradients(const Tensor& x) const {
    kChecks.has_dimensions("x", x);
    const Tensor rows = as_rows(x);
    check_matrix(kChecks, "x", rows, rows_, inputs_, *down);
    Tensors a_grads;
    std::vector<NarrowOperands> operands;
    for (size_t i = 0, first = 0; i < masks_.size(); first += adapters_.padded_rank(i++)) {
      const Tensor& a_grad = a_grads.emplace_back(empty_rows(adapters_.a[i], inputs_));
      operands.push_back(
          {{.wide = matrix_of(rows),
            .mask = matrix_of(masks_[i]),
            .terms = matrix_of(low_grad).slice_columns(first, adapters_.padded_rank(i)),
            .outer = matrix_of(a_grad).transposed()},
           &rows,
           nullptr,
           &*low_grad,
           &masks_[i]});
    }
    multiply_narrow(operands, {});
    return a_grads;
  }

  // A layer without a weight has a backward of its own.
  Tensor input_gradient(std::span<const OptionalTensor> weights) const {
    if (weights.size() != grads_.size()) kChecks.fail("each layer must have a weight or None");
    std::vector<Product> bases;
    for (size_t layer = 0; layer < weights.size(); ++layer) {
      const int64_t outputs = grads_[layer].sizes()[1];
      check_matrix(kChecks, "grad", grads_[layer], rows_, outputs, *down);
      if (!weights[layer]) continue;
      check_matrix(kChecks, "weight", *weights[layer], outputs, inputs_, *down);
      bases.push_back({grads_[layer], transposed(*weights[layer])});
    }
    Shape ranks;
    for (size_t i = 0; i < masks_.size(); ++i) ranks.push_back(adapters_.padded_rank(i));
    return sum_products(bases, {*low_grad, transposed(*down)}, std::nullopt, {masks_, ranks});
  }

  bool has_masks() const { return std::ranges::any_of(masks_, &OptionalTensor::has_value); }

  OptionalTensor low_grad;  // Times each adapter's boost.
  OptionalTensor down;      // The adapters' `a` below each other, in the gradients' dtype.
  Tensors b_grads;

 private:
  void through_b(const Tensor& low, bool trains_b) {
    std::vector<NarrowOperands> operands;
    std::vector<Conversion> conversions;
    for (size_t layer = 0, i = 0, first = 0; layer < grads_.size(); ++layer) {
      for (const size_t end = i + adapters_.counts[layer]; i < end;
           first += adapters_.padded_rank(i++)) {
        const Tensor &grad = grads_[layer], &b = adapters_.b[i];
        const int64_t rank = adapters_.padded_rank(i);
        check_matrix(kChecks, "grad", grad, rows_, b.sizes()[0], low);
        conversions.push_back({matrix_of(adapters_.a[i]), matrix_of(down).slice_rows(first, rank)});
        NarrowOperands& own = operands.emplace_back(
            NarrowOperands{{.wide = matrix_of(grad),
                            .factor = matrix_of(b),
                            .low = matrix_of(low_grad).slice_columns(first, rank),
                            .low_scale = adapters_.scales[i] * adapters_.boosts[i]},
                           &grad,
                           &b});
        if (!trains_b) continue;
        own.terms = matrix_of(low).slice_columns(first, rank), own.terms_tensor = &low;
        own.outer = matrix_of(b_grads.emplace_back(empty_rows(b, b.sizes()[1])));
        own.outer_scale = adapters_.scales[i];
      }
    }
    multiply_narrow(operands, std::move(conversions));
  }

  Adapters adapters_;
  OptionalTensors masks_;
  Tensors grads_;
  int64_t rows_, inputs_;
};

// Returns the gradients of x if it `needs_x`, of each `a` if it gets x, and of each `b` if it
// `trains_b`.
std::tuple<Tensor, Tensors, Tensors> lora_backward(
    Tensors grads, OptionalTensor x, OptionalTensors weights, Tensors a, Tensors b,
    OptionalTensors masks, std::vector<double> scales, std::vector<double> boosts,
    std::vector<int64_t> counts, Tensor low, bool trains_b, bool needs_x) {
  const Tensor* reader = !a.empty()                       ? &a[0]
                         : !weights.empty() && weights[0] ? &*weights[0]
                                                          : nullptr;
  if (!reader || reader->rank() != 2) kChecks.fail("it needs an adapter or a weight");
  const int64_t inputs = reader->sizes()[1];
  GroupBackward group(
      grads, {std::move(a), std::move(b), std::move(scales), std::move(boosts), std::move(counts)},
      std::move(masks), low, inputs, trains_b);
  Tensors a_grads = x ? group.a_gradients(*x) : Tensors{};
  Tensor x_grad =
      needs_x ? shaped_like(grads.at(0), group.input_gradient(weights)) : empty_matrix(low, 0, 0);
  return {std::move(x_grad), std::move(a_grads), std::move(group.b_grads)};
}

// The backward through an MLP's last layer and its gate. Returns the gradients of gate and value;
// their product, if it `trains_a` or `trains_weight`; and the gradients of that layer's adapters.
std::tuple<Tensors, Tensor, Tensors, Tensors> lora_mlp_backward(
    Tensors grads, Tensor gate, Tensor value, Text activation, OptionalTensors weights, Tensors a,
    Tensors b, OptionalTensors masks, std::vector<double> scales, std::vector<double> boosts,
    std::vector<int64_t> counts, Tensor low, bool trains_weight, bool trains_a, bool trains_b) {
  if (grads.size() != 1 || weights.size() != 1 || !weights[0] || gate.rank() != 2) {
    kChecks.fail("it needs one layer, and a matrix as the gate");
  }
  const int64_t width = gate.sizes()[1];
  GroupBackward group(
      grads, {std::move(a), std::move(b), std::move(scales), std::move(boosts), std::move(counts)},
      std::move(masks), low, width, trains_b);
  check_matrix(kChecks, "low", low, gate.sizes()[0], low.sizes()[1], gate);
  check_matrix(kChecks, "grad", as_rows(grads[0]), gate.sizes()[0], grads[0].sizes().back(), gate);

  // A mask covers only the adapters' term, so that cannot join the sum in the gate's kernel.
  const bool needs_product = trains_weight || trains_a;
  auto [both, product, _] =
      group.has_masks() ? gate_backward(group.input_gradient(weights), {}, gate, value, activation,
                                        "first", needs_product, false)
                        : gate_backward(as_rows(grads[0]), weights[0], gate, value, activation,
                                        "first", needs_product, false, group.low_grad, group.down);
  Tensors halves;
  for (const int64_t first : {int64_t{0}, width})
    halves.push_back(shaped_like(grads[0], columns_of(both, first, width)));
  Tensors a_grads = trains_a ? group.a_gradients(product) : Tensors{};
  return {std::move(halves), std::move(product), std::move(a_grads), std::move(group.b_grads)};
}

constexpr Binding kBindings[] = {
    {"_lora_backward(Tensor[] grads, Tensor? x, Tensor?[] weights, Tensor[] a, Tensor[] b, "
     "Tensor?[] masks, float[] scales, float[] boosts, int[] counts, Tensor low, bool trains_b, "
     "bool needs_x) -> (Tensor, Tensor[], Tensor[])",
     boxed<lora_backward>},
    {"_lora_mlp_backward(Tensor[] grads, Tensor gate, Tensor value, str activation, Tensor?[] "
     "weights, Tensor[] a, Tensor[] b, Tensor?[] masks, float[] scales, float[] boosts, int[] "
     "counts, Tensor low, bool trains_weight, bool trains_a, bool trains_b) -> (Tensor[], Tensor, "
     "Tensor[], Tensor[])",
     boxed<lora_mlp_backward>},
};

}  // namespace

extern constinit const Family kLoraBackward = kBindings;

}  // namespace fused_ops::ops
