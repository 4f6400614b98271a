// norm(residual + gate * x) * (offset + scale) + shift, where the gate, the scale and the shift are
// rows that broadcast. Those three *modulators* have the dtype of the result, or all that of the
// arithmetic. Either all tensors are float64 or none is.
#pragma once

#include "api/partials.h"

namespace fused_ops {

struct Modulation {
  bool is_centred;  // True for a layer norm, and false for an RMS norm.
  double eps, offset;
};

// All but x may be absent, and then count as the value that changes nothing. A residual comes with
// a sum, and has its dtype, which is the result's too. Without a result there is no norm.
struct ModulatedForward {
  enum Operand { kX, kResidual, kGate, kScale, kShift, kResult, kSum };
};

// The loop comes from make_rows.
void modulated_forward(Cpu, const Loop& rows, const Modulation& modulation);
void modulated_forward(Gpu, const Loop& rows, const Modulation& modulation);

// kInput is what was normalized, and is absent together with the result's gradient. kX is there for
// the gate's gradient alone, and kXGrad only beside a gate. All but the modulators have one dtype.
struct ModulatedBackward {
  enum Operand { kInput, kGrad, kSumGrad, kX, kGate, kScale, kInputGrad, kXGrad };
  enum Total { kScaleGrad, kShiftGrad, kGateGrad };
};

// The loop comes from make_grouped_rows. The gate and the scale do not change within a group.
void modulated_backward(Cpu, const Loop& rows, const Modulation& modulation,
                        const GroupTotals<3>& totals);
void modulated_backward(Gpu, const Loop& rows, const Modulation& modulation,
                        const GroupTotals<3>& totals);

}  // namespace fused_ops
