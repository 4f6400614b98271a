// The exact GELU by table look-up, for AVX-512, where 32 entries fit two registers. It takes half
// the instructions of math::Gelu, and meets the same bounds.
#pragma once

#include "core/types.h"

namespace fused_ops::cpu {

// Fills `result` in groups of 16, until `count` is reached or a group holds a NaN or a value below
// the table. Returns how many it filled: 0 on other CPUs.
int tabled_gelu(Precision precision, const float* x, float* result, int count);

}  // namespace fused_ops::cpu
