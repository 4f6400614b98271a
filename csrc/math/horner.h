#pragma once

#include "core/types.h"

namespace fused_ops::math {

// The polynomial with these coefficients, constant first.
template <class... Rest>
FUSED_OPS_INLINE float horner(float x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return horner(x, rest...) * x + constant;
  }
}

}  // namespace fused_ops::math
