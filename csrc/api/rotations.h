// The rotary embedding's kernels.
#pragma once

#include "api/norms.h"

namespace fused_ops {

struct Rotation {
  bool is_adjacent;    // If false, a pair has a feature from each half.
  bool is_transposed;  // The gradient is the transposed rotation.
  bool is_per_pair;    // Whether the tables end in width / 2 features.
  int64_t width;
};

enum RotaryOperand { kRotaryX, kRotaryCos, kRotarySin, kRotaryResult, kRotaryGrad };

// One or two loops from make_rows, with one dtype of x, and one of the tables. Either all tensors
// are float64 or none is. Operands: x, cos, sin -> the result, in the dtype of x.
void rotate(Cpu, std::span<const Loop> tensors, const Rotation& rotation);
void rotate(Gpu, std::span<const Loop> tensors, const Rotation& rotation);

// An RMS norm, and then the rotation, with the same operands. False if the back end has no kernel
// for such rows, and then nothing was written.
bool rms_rotary_forward(Cpu, const Loop& rows, const Norm& norm, const Rotation& rotation);
bool rms_rotary_forward(Gpu, const Loop& rows, const Norm& norm, const Rotation& rotation);

// The rotation is transposed. The result is the gradient of x, or none. The last operand is the
// gradient of the forward's result, in the dtype of x.
bool rms_rotary_backward(Cpu, const Loop& rows, const Norm& norm, const Rotation& rotation,
                         Buffer weight_grad);
bool rms_rotary_backward(Gpu, const Loop& rows, const Norm& norm, const Rotation& rotation,
                         Buffer weight_grad);

}  // namespace fused_ops
