#include "cpu/common/tabled_gelu.h"

#include "cpu/common/simd.h"
#include "math/tail_table.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace fused_ops::cpu {
namespace {

#ifdef __x86_64__
template <int kTerms>
__attribute__((target("avx512f,avx512dq"))) int look_up(const float (&table)[kTerms][32],
                                                        const float* x, float* result, int count) {
  __m512 low[kTerms], high[kTerms];
  for (int k = 0; k < kTerms; ++k) {
    low[k] = _mm512_loadu_ps(table[k]);
    high[k] = _mm512_loadu_ps(table[k] + 16);
  }
  const __m512 end = _mm512_set1_ps(31.49f / math::kTailTableScale);
  const __m512 rounder = _mm512_set1_ps(0x1.8p23f);  // Leaves the nearest integer in the low bits.
  const __m512 scale = _mm512_set1_ps(math::kTailTableScale);
  constexpr int kSmallerMagnitude = 0b1010;

  int i = 0;
  for (; i < count; i += 16) {
    const __m512 g = _mm512_loadu_ps(x + i);
    if (_mm512_cmp_ps_mask(g, -end, _CMP_NGE_UQ)) break;
    // Above the table, the tail is too small to change the result.
    const __m512 a = _mm512_range_ps(g, end, kSmallerMagnitude);
    const __m512 rounded = _mm512_fmadd_ps(a, scale, rounder);
    const __m512 fraction = _mm512_fmsub_ps(a, scale, rounded - rounder);
    const __m512i entry = _mm512_castps_si512(rounded);
    __m512 tail = _mm512_permutex2var_ps(low[kTerms - 1], entry, high[kTerms - 1]);
    for (int k = kTerms - 2; k >= 0; --k) {
      tail = _mm512_fmadd_ps(tail, fraction, _mm512_permutex2var_ps(low[k], entry, high[k]));
    }
    _mm512_storeu_ps(result + i, _mm512_fnmadd_ps(a, tail, _mm512_max_ps(g, _mm512_setzero_ps())));
  }
  return i;
}
#endif

}  // namespace

int tabled_gelu(Precision precision, const float* x, float* result, int count) {
#ifdef __x86_64__
  if (isa() == Isa::kAvx512) {
    return precision == Precision::k16 ? look_up(math::kTailTable16, x, result, count)
                                       : look_up(math::kTailTable32, x, result, count);
  }
#endif
  return 0;
}

}  // namespace fused_ops::cpu
