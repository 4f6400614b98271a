// gelu_sum's kernels. The sums and their gradient have x's dtype or that of the arithmetic.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

// Operands: x -> the sums. `gelu` is a position in math::Gelus.
void gelu_sum_forward(Cpu, const Loop& loop, int gelu);
void gelu_sum_forward(Gpu, const Loop& loop, int gelu);

// Operands: x, the sums' gradient -> x's gradient.
void gelu_sum_backward(Cpu, const Loop& loop, int gelu);
void gelu_sum_backward(Gpu, const Loop& loop, int gelu);

}  // namespace fused_ops
