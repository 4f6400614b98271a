// A group norm, between its passes over the data: what follows from a group's sums for each
// channel. This is in float64, since it runs once for a whole plane.
#pragma once

#include "math/activations.h"

namespace fused_ops::math {

// Of one group of one sample.
struct GroupMoments {
  double mean, scale;  // The scale is 1 / sqrt(variance + eps).

  // From the sums of `count` values less a `pivot`, and of the squares of those differences.
  static FUSED_OPS_INLINE GroupMoments of(double pivot, double sum, double squares, double count,
                                          double eps) {
    const double mean = sum / count;
    return {pivot + mean, 1 / ::sqrt(at_least(squares / count - mean * mean, 0.) + eps)};
  }
};

// Over a plane: the gradient before the activation, that times x less its centre, and the latter.
using GradientSums = Array<double, 3>;

// The means over a group of weight * gradient, and of that times the normalized value.
using GroupSlopes = Array<double, 2>;

// Before its activation, an element's result is (x - centre) * factor + shift. The gradient of x is
// that result's gradient * factor + (x - centre) * tilt + level.
template <class R>
struct ChannelTerms {
  R centre, factor, shift, tilt, level;

  template <class Activation, Precision P>
  FUSED_OPS_INLINE R result(R x) const {
    return Activation::template value<P>((x - centre) * factor + shift);
  }

  template <class Activation, Precision P>
  FUSED_OPS_INLINE R before_activation(R x, R grad) const {
    return Activation::template evaluate<P>((x - centre) * factor + shift).slope * grad;
  }

  template <class Activation, Precision P>
  FUSED_OPS_INLINE R x_grad(R x, R grad) const {
    return before_activation<Activation, P>(x, grad) * factor + ((x - centre) * tilt + level);
  }
};

// One channel of one sample. `addend` is added to all its values before the norm.
template <class R>
struct Channel {
  GroupMoments moments;
  double weight, bias, addend;

  FUSED_OPS_INLINE R centre() const { return R(moments.mean - addend); }

  // What the centre's rounding leaves to be added to x less the centre.
  FUSED_OPS_INLINE double rest() const { return centre() - (moments.mean - addend); }

  FUSED_OPS_INLINE ChannelTerms<R> terms(const GroupSlopes& slopes = {}) const {
    const double factor = weight * moments.scale, tilt = -moments.scale * moments.scale * slopes[1];
    return {centre(), R(factor), R(bias + factor * rest()), R(tilt),
            R(tilt * rest() - moments.scale * slopes[0])};
  }

  FUSED_OPS_INLINE double weight_grad(const GradientSums& sums) const {
    return moments.scale * (sums[1] + rest() * sums[0]);
  }

  // The sum of the gradients of x over the plane.
  FUSED_OPS_INLINE double addend_grad(const GradientSums& sums, const GroupSlopes& slopes,
                                      double positions) const {
    const double normalized = moments.scale * (sums[2] + rest() * positions);
    return moments.scale * (weight * sums[0] - slopes[0] * positions - slopes[1] * normalized);
  }
};

}  // namespace fused_ops::math
