// An RMS norm times an activated gate. Its loops come from make_rows, and the norm is not centred.
#pragma once

#include "api/norms.h"

namespace fused_ops {

// `activation` is a position in math::Activations.
// Operands: x, the gate -> the result, which has the dtype of x.
void gated_norm_forward(Cpu, const Loop& rows, const Norm& norm, int activation);
void gated_norm_forward(Gpu, const Loop& rows, const Norm& norm, int activation);

// Operands: x, the gate, the result's gradient -> those of x and the gate, each with its dtype or
// absent.
void gated_norm_backward(Cpu, const Loop& rows, const Norm& norm, int activation,
                         Buffer weight_grad);
void gated_norm_backward(Gpu, const Loop& rows, const Norm& norm, int activation,
                         Buffer weight_grad);

}  // namespace fused_ops
