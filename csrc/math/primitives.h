// The few operations that differ between host and device. On the GPU each float version is one
// instruction; on the CPU it is free of branches and calls, so that loops over it vectorise.
#pragma once

#include <bit>
#include <cmath>

#include "math/polynomials.h"

namespace fused_ops::math {

constexpr double kLog2E = 1.4426950408889634;

// Unlike fmin and fmax, these keep a NaN in x.
template <class R>
FUSED_OPS_INLINE R at_most(R x, R bound) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<R, float>) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(bound));
    return x;
  }
#endif
  return x > bound ? bound : x;
}

template <class R>
FUSED_OPS_INLINE R at_least(R x, R bound) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<R, float>) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(bound));
    return x;
  }
#endif
  return x < bound ? bound : x;
}

template <class R>
FUSED_OPS_INLINE R clamp_magnitude(R x, R bound) {
  return at_least(at_most(x, bound), -bound);
}

// 2^x for x <= 0, and on a GPU for any x, within 2 ulp. Results below the smallest normal float are
// zero.
FUSED_OPS_INLINE float exp2_nonpositive(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  // Adding this rounds x to a whole number, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float bounded = at_least(x, -127.f);
  const float rounded = bounded + kRounder;
  const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) << 23);
  return power * exp2_fraction(bounded - (rounded - kRounder));
#endif
}

FUSED_OPS_INLINE double exp2_nonpositive(double x) { return ::exp2(x); }

template <class R>
FUSED_OPS_INLINE R exp_nonpositive(R x) {
  return exp2_nonpositive(x * R(kLog2E));
}

// 1 - exp(-x) for x >= 0, which does not cancel near 0.
template <class R>
FUSED_OPS_INLINE R one_minus_exp(R x) {
  if constexpr (std::is_same_v<R, double>) {
    return -::expm1(-x);
  } else {
    const R small = x * expm1_ratio(x), large = 1 - exp_nonpositive(-x);
    return x < kExpm1End ? small : large;
  }
}

// 1 / x for x >= 1, within 1 ulp.
template <class R>
FUSED_OPS_INLINE R reciprocal(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<R, float>) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
  }
#endif
  return 1 / x;
}

// Within 2 ulp.
template <class R>
FUSED_OPS_INLINE R inverse_sqrt(R x) {
#ifdef __CUDA_ARCH__
  return ::rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

}  // namespace fused_ops::math
