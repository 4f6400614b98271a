// Turns a pair of features. Each of the two has its own cosine and sine.
#pragma once

#include "core/types.h"

namespace fused_ops::math {

template <class R>
using Both = Array<R, 2>;

// The gradient is the same rotation, with these in place of the sines.
template <class R>
FUSED_OPS_INLINE Both<R> transposed(const Both<R>& sin) {
  return {-sin[1], -sin[0]};
}

template <class R>
FUSED_OPS_INLINE Both<R> rotated(const Both<R>& x, const Both<R>& cos, const Both<R>& sin) {
#ifdef __CUDA_ARCH__
  // Spelled out, so that every kernel rounds the same product.
  return {::fma(x[0], cos[0], -x[1] * sin[0]), ::fma(x[1], cos[1], x[0] * sin[1])};
#else
  return {x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1]};
#endif
}

}  // namespace fused_ops::math
