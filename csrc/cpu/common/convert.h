// Conversions between stored and arithmetic types, without branches so that they vectorise.
#pragma once

#include <bit>
#include <cmath>

#include "core/types.h"

namespace fused_ops::cpu {

inline uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

inline float widen(float x) { return x; }
inline double widen(double x) { return x; }
inline float widen(uint8_t x) { return x; }
inline float widen(BFloat16 x) { return from_bits(uint32_t{x.bits} << 16); }

inline float widen(Half x) {
  const int32_t magnitude = x.bits & 0x7fff;
  const uint32_t exponent_bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (exponent_bias << 23);
  const uint32_t subnormal = bits_of(float(magnitude) * 0x1p-24f);
  return from_bits((magnitude < 0x400 ? subnormal : normal) | uint32_t(x.bits & 0x8000) << 16);
}

// Drops the low kDropped bits, rounding to nearest and ties to even.
template <int kDropped>
uint32_t round_off(uint32_t bits) {
  return (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

template <class T, class R>
T narrow(R x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {uint16_t(x != x ? 0x7fc0 : round_off<16>(bits_of(x)))};
  } else if constexpr (std::is_same_v<T, Half>) {
    const float a = std::abs(float(x));
    const uint32_t normal = round_off<13>(bits_of(a) - ((127 - 15) << 23));
    // Near 0.5 a float's last place is a half's smallest subnormal, so the sum does the rounding.
    const uint32_t subnormal = bits_of(a + 0.5f) - bits_of(0.5f);
    const uint32_t finite = a < 0x1p-14f ? subnormal : normal;
    const uint32_t magnitude = a < 65520.f ? finite : a == a ? 0x7c00 : 0x7e00;
    return {uint16_t(magnitude | (bits_of(x) >> 16 & 0x8000))};
  } else {
    return x;
  }
}

}  // namespace fused_ops::cpu
