// The gated activations' kernels. All operands have one dtype.
#pragma once

#include "core/backend.h"
#include "core/loop.h"
#include "math/gated.h"

namespace fused_ops {

// Operands: gate, value -> result.
void gated_forward(Cpu, const Loop& loop, const math::GateOptions& options);
void gated_forward(Gpu, const Loop& loop, const math::GateOptions& options);

// Operands: gate, value, the result's gradient -> the gate's gradient, the value's gradient.
void gated_backward(Cpu, const Loop& loop, const math::GateOptions& options);
void gated_backward(Gpu, const Loop& loop, const math::GateOptions& options);

}  // namespace fused_ops
