// The last step of a sum that several blocks or tasks have shared.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

// Operands: partial sums, in the type of the arithmetic -> their totals times `scale`. The totals
// have stride 0 along one axis at most.
void add_partials(Cpu, const Loop& loop, double scale);
void add_partials(Gpu, const Loop& loop, double scale);

}  // namespace fused_ops
