// The two ways in which models hold the weights of gate and value, behind one interface. Making
// one checks them; allocate() and compute() give gate and value by way of PyTorch's own product.
#pragma once

#include "api/linear.h"
#include "ops/common/matrices.h"
#include "shim/device.h"

namespace fused_ops {

// Gives the activation's position.
inline int check_input(const Checks& checks, const Tensor& x, std::string_view activation) {
  const int index = activation_index(checks, activation);
  checks.floating("x", x);
  checks.has_dimensions("x", x);
  return index;
}

// F.linear, where `x` is contiguous or a matrix, and the layer has been checked.
inline Tensor project(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  Tensor result = empty_rows(x, weight.sizes()[0]);
  if (!has_few_rows(x.device(), matrix_of(x), {matrix_of(weight)})) {
    aten_linear(as_rows(x), weight, bias, as_rows(result));
    return result;
  }
  on_gpu(x.device(), [&](auto gpu) {
    few_rows_linear(gpu, matrix_of(x), matrix_of(weight), matrix_of(bias), matrix_of(result));
  });
  return result;
}

// A gradient from sum() repeats one element. cuBLAS would copy it, and so do we.
inline Tensor with_dense_rows(Tensor grad) {
  return is_broadcast(grad.view(), grad.sizes()) ? grad.contiguous_copy(grad.sizes())
                                                 : std::move(grad);
}

// An nn.Linear's parameters, whose names start with `prefix`.
struct Layer {
  const char* prefix;
  const Tensor& weight;
  const OptionalTensor& bias;

  std::string name(const char* parameter) const { return prefix + std::string(parameter); }

  // Returns the number of outputs.
  int64_t check(const Checks& checks, const Tensor& x, int64_t inputs) const {
    checks.like_x(name("weight"), weight, x);
    if (weight.rank() != 2 || weight.sizes()[1] != inputs) {
      checks.fail(name("weight"), " must have shape [out_features, ", inputs, "], but got ",
                  describe(weight.sizes()));
    }
    const int64_t outputs = weight.sizes()[0];
    if (!bias) return outputs;
    checks.like_x(name("bias"), *bias, x);
    checks.shape(name("bias"), *bias, Shape{outputs});
    return outputs;
  }
};

// One layer that holds gate and value.
class PackedProjection {
 public:
  PackedProjection(const Checks& checks, const Tensor& x, Layer layer, std::string_view gate)
      : layer_(layer), part_(gate_part(checks, gate)) {
    const int64_t outputs = layer.check(checks, x, x.sizes().back());
    if (outputs % 2) checks.fail("weight must have an even number of rows, but got ", outputs);
  }

  int64_t width() const { return layer_.weight.sizes()[0] / 2; }
  bool is_interleaved() const { return part_ == GatePart::kEven; }
  GateAndValue weights() const { return split_rows(matrix_of(layer_.weight), part_); }
  GateAndValue biases() const { return split_columns(matrix_of(layer_.bias), part_); }

  GateAndValue allocate(const Tensor& x) {
    return split_columns(matrix_of(packed.emplace(empty_rows(x, 2 * width()))), part_);
  }

  void compute(const Tensor& x) const { aten_linear(x, layer_.weight, layer_.bias, *packed); }

  OptionalTensor packed;

 private:
  Layer layer_;
  GatePart part_;
};

// A layer for the gate, and one for the value.
class SeparateProjections {
 public:
  SeparateProjections(const Checks& checks, const Tensor& x, Layer gate, Layer value)
      : gate_(gate), value_(value) {
    const int64_t outputs = gate.check(checks, x, x.sizes().back());
    if (value.check(checks, x, x.sizes().back()) != outputs) {
      checks.fail("value_weight must have shape ", describe(gate.weight.sizes()),
                  " like gate_weight, but got ", describe(value.weight.sizes()));
    }
  }

  int64_t width() const { return gate_.weight.sizes()[0]; }
  bool is_interleaved() const { return false; }
  GateAndValue weights() const { return {matrix_of(gate_.weight), matrix_of(value_.weight)}; }
  GateAndValue biases() const { return {matrix_of(gate_.bias), matrix_of(value_.bias)}; }

  GateAndValue allocate(const Tensor& x) {
    return {matrix_of(gate.emplace(empty_rows(x, width()))),
            matrix_of(value.emplace(empty_rows(x, width())))};
  }

  void compute(const Tensor& x) const {
    aten_linear(x, gate_.weight, gate_.bias, *gate);
    aten_linear(x, value_.weight, value_.bias, *value);
  }

  OptionalTensor gate, value;

 private:
  Layer gate_, value_;
};

}  // namespace fused_ops
