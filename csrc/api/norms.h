// The norms' kernels. Their loops come from make_rows. Either all tensors are float64 or none is.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

// Parameters and their gradients are dense, 16-byte aligned vectors, or absent. The parameters have
// the dtype that all other tensors share, or both that of the arithmetic.
struct Norm {
  bool is_centred;  // True for a layer norm, and false for an RMS norm.
  double eps, offset;
  Buffer weight, bias;  // An absent weight counts as ones, and then there is no offset.
};

// Operands: x, a residual or none -> the result, and with a residual the sum.
// Only an RMS norm takes a residual. Without one, a fourth operand gets a copy of x, and then the
// result has the dtype of x.
void norm_forward(Cpu, const Loop& rows, const Norm& norm);
void norm_forward(Gpu, const Loop& rows, const Norm& norm);

// Operands: the norm's input, the result's gradient, the sum's or none -> the input's, or none.
// With the sum's gradient, or in a layer norm, they all have one dtype.
void norm_backward(Cpu, const Loop& rows, const Norm& norm, Buffer weight_grad, Buffer bias_grad);
void norm_backward(Gpu, const Loop& rows, const Norm& norm, Buffer weight_grad, Buffer bias_grad);

}  // namespace fused_ops
