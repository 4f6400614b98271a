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

}  // namespace fused_ops::ops
