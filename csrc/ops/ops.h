// The operators. bindings.cpp has their schemas.
#pragma once

#include <string_view>
#include <tuple>

#include "ops/torch_compat.h"

namespace fused_ops::ops {

using Text = std::string_view;
using Limit = std::optional<double>;
using Gradients = std::tuple<Tensor, Tensor>;  // One that is not needed has no elements.
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

Tensor geglu(Tensor x, int64_t dim, Text approximate, Text gate);
Tensor swiglu(Tensor x, int64_t dim, Text gate);
Tensor glu(Tensor x, Text activation, int64_t dim, Text gate, Limit limit, double offset);
Tensor glu_backward(Tensor grad, Tensor x, Text activation, int64_t dim, Text gate, Limit limit,
                    double offset);
Tensor act_mul(Tensor gate, Tensor value, Text activation, Limit limit, double offset);
Gradients act_mul_backward(Tensor grad, Tensor gate, Tensor value, Text activation, Limit limit,
                           double offset, bool needs_gate, bool needs_value);

// The widened forms, which autocast calls, return at least float32.
Tensor welsch_loss(Tensor input, Tensor target, double beta, Text reduction);
Tensor welsch_loss_widened(Tensor input, Tensor target, double beta, Text reduction);
Gradients welsch_loss_backward(Tensor grad, Tensor input, Tensor target, double beta,
                               Text reduction, bool needs_input, bool needs_target);

Tensor gelu_sum(Tensor x, int64_t dim, bool keepdim, Text approximate);
Tensor gelu_sum_widened(Tensor x, int64_t dim, bool keepdim, Text approximate);
Tensor gelu_sum_backward(Tensor grad, Tensor x, int64_t dim, bool keepdim, Text approximate);

Tensor broadcast_mask(Tensor x, Tensor mask, int64_t src);
Tensor broadcast_mask_backward(Tensor grad, Tensor mask, int64_t src);

// The training forms also return gate and value as matrices, packed if the weight is.
Tensor linear_glu(Tensor x, Tensor weight, OptionalTensor bias, Text activation, Text gate);
std::tuple<Tensor, Tensor> linear_glu_training(Tensor x, Tensor weight, OptionalTensor bias,
                                               Text activation, Text gate);
Tensor linear_act_mul(Tensor x, Tensor gate_weight, Tensor value_weight, OptionalTensor gate_bias,
                      OptionalTensor value_bias, Text activation);
ThreeTensors linear_act_mul_training(Tensor x, Tensor gate_weight, Tensor value_weight,
                                     OptionalTensor gate_bias, OptionalTensor value_bias,
                                     Text activation);
Tensor gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight,
                 Text activation, OptionalTensor gate_bias, OptionalTensor value_bias,
                 OptionalTensor out_bias);
ThreeTensors gated_mlp_training(Tensor x, Tensor gate_weight, Tensor value_weight,
                                Tensor out_weight, Text activation, OptionalTensor gate_bias,
                                OptionalTensor value_bias, OptionalTensor out_bias);

// `grad` is the product's gradient, or with `out_weight` that of the product's projection. Returns
// the gradients of gate and value, packed as `packing` says; the product; and the first's column
// sums. One that is not needed has no elements.
ThreeTensors gated_linear_backward(Tensor grad, OptionalTensor out_weight, Tensor gate,
                                   Tensor value, Text activation, Text packing, bool needs_product,
                                   bool needs_sums);

// Why the forward, or gated_mlp's backward, would not use the Hopper kernel. Empty if it would.
std::string projection_obstacle(Tensor x, Tensor gate_weight, Tensor value_weight,
                                OptionalTensor gate_bias, OptionalTensor value_bias,
                                bool interleaved);
std::string backward_obstacle(Tensor grad, Tensor out_weight);

}  // namespace fused_ops::ops
