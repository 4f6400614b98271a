// Written by tools/fit_polynomials.py: change that script, not this file.
#pragma once

#include "math/horner.h"

namespace fused_ops::math {

constexpr float kTailEnd = 13.4f;
constexpr float kTailScale = 0.3125f;
constexpr float kExpm1End = 0.5f;

// log2 Phi(-x).
// Absolute error 3.4e-05 on [0, 13.4].
FUSED_OPS_INLINE float log2_normal_tail(float x) {
  return horner(x, -1.00003338e+00f, -1.15093315e+00f, -4.58891332e-01f, -5.38764335e-02f,
                8.63457751e-03f, -1.01359875e-03f, 8.26723408e-05f, -4.38907546e-06f,
                1.35483560e-07f, -1.83740378e-09f);
}

// Phi(-a) exp(a^2 / 2) / x, where x = 1 / (1 + kTailScale a).
// Relative error 5.9e-06 on [0.193, 1].
FUSED_OPS_INLINE float scaled_tail_16(float x) {
  return horner(x, 1.24794997e-01f, 1.22280590e-01f, 1.29916728e-01f, 2.58005131e-02f,
                1.69188201e-01f, -7.19839558e-02f);
}

// Phi(-a) exp(a^2 / 2) / x, where x = 1 / (1 + kTailScale a).
// Relative error 1.0e-07 on [0.193, 1].
FUSED_OPS_INLINE float scaled_tail_32(float x) {
  return horner(x, 1.24625906e-01f, 1.25580356e-01f, 1.04456864e-01f, 1.27204850e-01f,
                -5.87791093e-02f, 2.22954839e-01f, -2.11210325e-01f, 7.32160732e-02f,
                -8.04941263e-03f);
}

// 2^x.
// Relative error 1.6e-08 on [-0.5, 0.5].
FUSED_OPS_INLINE float exp2_fraction(float x) {
  return horner(x, 1.00000000e+00f, 6.93147182e-01f, 2.40226462e-01f, 5.55032864e-02f,
                9.61848907e-03f, 1.33999321e-03f, 1.53458124e-04f);
}

// (1 - exp(-x)) / x.
// Relative error 7.0e-09 on [1e-30, 0.5].
FUSED_OPS_INLINE float expm1_ratio(float x) {
  return horner(x, 1.00000000e+00f, -4.99999821e-01f, 1.66662246e-01f, -4.16290909e-02f,
                8.18738621e-03f, -1.12163485e-03f);
}

}  // namespace fused_ops::math
