// The Welsch loss's kernels. It is symmetric, so its tensors are just a and b here. They have one
// dtype, or a has 16 bits and b is float32.
#pragma once

#include "core/backend.h"
#include "core/loop.h"
#include "math/welsch.h"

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

// The operands are the input and the target, of one dtype, then optional betas and factors in the
// dtype of the arithmetic. The first function gives the terms, in either dtype. The second gives
// their sum, in the dtype of the arithmetic.
void weighted_welsch_terms(Cpu, const Loop& loop, math::WelschTerm term, double beta);
void weighted_welsch_terms(Gpu, const Loop& loop, math::WelschTerm term, double beta);
void weighted_welsch_sum(Cpu, const Loop& loop, math::WelschTerm term, double beta, double scale);
void weighted_welsch_sum(Gpu, const Loop& loop, math::WelschTerm term, double beta, double scale);

// Operands: a sum, the sum of its weights -> the mean. All have the dtype of the arithmetic.
void weighted_mean(Cpu, const Loop& loop);
void weighted_mean(Gpu, const Loop& loop);

}  // namespace fused_ops
