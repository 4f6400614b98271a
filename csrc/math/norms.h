// RMS and layer norms: the terms of a row's sums, and what follows from those for each element.
//
// A layer norm's variance cancels where the mean is above the spread. Such a row is summed again,
// less its first mean. The second mean is then what that left over.
#pragma once

#include "math/primitives.h"

namespace fused_ops::math {

template <class R>
struct NormOptions {
  R eps, count, inverse_count;
  bool subtracts_mean;  // If false, the code for a layer norm computes an RMS norm.

  NormOptions(double eps, int64_t count, bool subtracts_mean = true)
      : eps(eps), count(count), inverse_count(1.0 / count), subtracts_mean(subtracts_mean) {}

  // Exact for a constant row.
  FUSED_OPS_INLINE R mean(R sum) const {
#ifdef __CUDA_ARCH__
    const R rough = sum * inverse_count;
    return ::fma(::fma(-rough, count, sum), inverse_count, rough);
#else
    return sum / count;
#endif
  }
};

template <class R, bool kCentred>
class Normalizer {
 public:
  using Sums = Array<R, 1 + kCentred>;

  static FUSED_OPS_INLINE Sums terms(R x) {
    if constexpr (kCentred) return {x * x, x};
    return {x * x};
  }

  Normalizer() = default;

  // `sums` may go on with others.
  template <int N>
  FUSED_OPS_INLINE Normalizer(const Array<R, N>& sums, const NormOptions<R>& options) {
    R variance = sums[0] * options.inverse_count;
    if constexpr (kCentred) {
      mean_ = options.subtracts_mean ? options.mean(sums[1]) : 0;
      has_cancelled_ = !(2 * mean_ * mean_ <= variance && variance < R(INFINITY));
      variance = at_least(variance - mean_ * mean_, R(0));
    }
    scale_ = inverse_sqrt(variance + options.eps);
  }

  FUSED_OPS_INLINE R normalized(R x) const { return (kCentred ? x - mean_ : x) * scale_; }

  // Whether the variance lost more than a bit.
  FUSED_OPS_INLINE bool has_cancelled() const { return has_cancelled_; }
  FUSED_OPS_INLINE R mean() const { return mean_; }

 protected:
  R mean_ = 0, scale_;
  bool has_cancelled_ = false;
};

// Here `grad` is that of the normalized element: the result's, times the weight.
template <class R, bool kCentred>
class NormGradient : public Normalizer<R, kCentred> {
 public:
  using Sums = Array<R, 2 + 2 * kCentred>;

  static FUSED_OPS_INLINE Sums terms(R x, R grad) {
    if constexpr (kCentred) return {x * x, x, grad * x, grad};
    return {x * x, grad * x};
  }

  NormGradient() = default;

  FUSED_OPS_INLINE NormGradient(const Sums& sums, const NormOptions<R>& options)
      : Normalizer<R, kCentred>(sums, options) {
    R covariance = sums[1 + kCentred] * options.inverse_count;
    if constexpr (kCentred) {
      grad_mean_ = options.subtracts_mean ? sums[3] * options.inverse_count : 0;
      covariance -= this->mean_ * grad_mean_;
    }
    projection_ = covariance * this->scale_;
  }

  FUSED_OPS_INLINE R input_grad(R normalized, R grad) const {
    return ((kCentred ? grad - grad_mean_ : grad) - normalized * projection_) * this->scale_;
  }

 private:
  R grad_mean_ = 0, projection_;
};

}  // namespace fused_ops::math
