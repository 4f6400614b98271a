// The Welsch loss's kernels. It is symmetric, so its tensors are just a and b here. They have one
// dtype, or a has 16 bits and b is float32.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

// Operands: a, b -> the loss, in b's dtype.
void welsch_elements(Cpu, const Loop& loop, double beta);
void welsch_elements(Gpu, const Loop& loop, double beta);

// Operands: a, b -> the loss's sum times `scale`, in a's dtype or that of the arithmetic.
void welsch_sum(Cpu, const Loop& loop, double beta, double scale);
void welsch_sum(Gpu, const Loop& loop, double beta, double scale);

// Operands: a, b, the result's gradient (in b's dtype or that of the arithmetic) -> the gradients
// of a and b, times `scale`.
void welsch_backward(Cpu, const Loop& loop, double beta, double scale);
void welsch_backward(Gpu, const Loop& loop, double beta, double scale);

}  // namespace fused_ops
