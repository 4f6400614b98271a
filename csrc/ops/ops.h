// The operators. bindings.cpp has their schemas.
#pragma once

#include <string_view>
#include <tuple>

#include "ops/torch_compat.h"

namespace fused_ops::ops {

using Text = std::string_view;
using Limit = std::optional<double>;
using Gradients = std::tuple<Tensor, Tensor>;  // One that is not needed has no elements.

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

}  // namespace fused_ops::ops
