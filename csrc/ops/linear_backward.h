// The gate's backward, which the layers with adapters share.
#pragma once

#include "shim/boxing.h"

namespace fused_ops::ops {

// `grad` is the product's gradient, or with `out_weight` that of the product's projection. Adapters
// on that projection add `low_grad` times `down`, which the caller has checked. Returns the
// gradients of gate and value, packed as `packing` says; the product; and the first's column sums.
// One that is not needed has no elements.
std::tuple<Tensor, Tensor, Tensor> gate_backward(Tensor grad, const OptionalTensor& out_weight,
                                                 const Tensor& gate, const Tensor& value,
                                                 Text activation, Text packing, bool needs_product,
                                                 bool needs_sums,
                                                 const OptionalTensor& low_grad = {},
                                                 const OptionalTensor& down = {});

}  // namespace fused_ops::ops
