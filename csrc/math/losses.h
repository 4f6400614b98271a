// Cross-entropy: what a row of logits comes to, and the loss and gradients that follow from that.
#pragma once

#include <limits>

#include "math/activations.h"

namespace fused_ops::math {

// Leaves logits as they are.
template <class R>
struct NoSoftcap {
  explicit NoSoftcap(double) {}

  FUSED_OPS_INLINE Evaluation<R> operator()(R logit) const { return {logit, 1}; }
};

// cap * tanh(logit / cap).
template <class R>
struct Softcap {
  R cap, rate;

  explicit Softcap(double cap) : cap(cap), rate(2 / cap) {}

  FUSED_OPS_INLINE Evaluation<R> operator()(R logit) const {
    const R a = std::abs(logit) * rate;
    const R odds = exp_nonpositive(-a), head = reciprocal(1 + odds);
    return {std::copysign(cap * one_minus_exp(a) * head, logit), 4 * odds * head * head};
  }
};

// Calls visit(functor) with one of the two. A cap of 0 stands for none.
template <class R, class Visitor>
void visit_softcap(double cap, Visitor&& visit) {
  cap > 0 ? visit(Softcap<R>(cap)) : visit(NoSoftcap<R>(cap));
}

// Of some logits z: their peak, the sums of exp(z - peak) and of z - peak, and their count.
// Taking all from the peak keeps a common offset from cancelling.
template <class R>
using Summary = Array<R, 4>;

enum SummaryPart { kPeak, kMass, kSpread, kCount };

// Finite, so that logits of -inf have no mass, and give no NaN.
template <class R>
constexpr R kLowestPeak = std::numeric_limits<R>::lowest();

struct MergeSummaries {
  template <class R>
  FUSED_OPS_INLINE Summary<R> operator()(const Summary<R>& a, const Summary<R>& b) const {
    const bool is_a_higher = a[kPeak] > b[kPeak];
    const Summary<R> high = is_a_higher ? a : b, low = is_a_higher ? b : a;
    const R drop = at_least(low[kPeak] - high[kPeak], kLowestPeak<R>);
    return {high[kPeak], high[kMass] + low[kMass] * exp_nonpositive(drop),
            high[kSpread] + low[kSpread] + low[kCount] * drop, high[kCount] + low[kCount]};
  }
};

// A row's loss has the derivative `softmax * exp(z - peak) + uniform` by each logit z, and
// `target` more by the target's.
template <class R>
struct alignas(16) Slopes {
  R peak, softmax, target, uniform;

  // Those of an ignored row, whose gradient is zero even where a logit or `grad` is not finite.
  FUSED_OPS_INLINE bool are_zero() const { return softmax == 0 && target == 0 && uniform == 0; }

  FUSED_OPS_INLINE R gradient(Evaluation<R> logit, bool is_target, R grad) const {
    const R slope = softmax * exp_nonpositive(logit.value - peak) + uniform;
    return (is_target ? slope + target : slope) * logit.slope * grad;
  }
};

template <class R>
struct CrossEntropy {
  int64_t ignore_index, classes;
  R smoothing, z_loss;

  FUSED_OPS_INLINE bool counts(int64_t target) const { return target != ignore_index; }
  FUSED_OPS_INLINE bool is_class(int64_t target) const { return target >= 0 && target < classes; }

  FUSED_OPS_INLINE R z_term(R logsumexp) const {
    return z_loss > 0 ? z_loss * logsumexp * logsumexp : 0;
  }

  // What the softmax is multiplied by in the gradient.
  FUSED_OPS_INLINE R softmax_factor(R logsumexp) const {
    return z_loss > 0 ? 1 + 2 * z_loss * logsumexp : 1;
  }

  // logit(column) reads one of the row.
  template <class Logit>
  FUSED_OPS_INLINE R loss(const Summary<R>& row, int64_t target, Logit logit,
                          Slopes<R>& slopes) const {
    slopes = {};
    if (!counts(target)) return 0;
    if (!is_class(target)) return slopes.softmax = NAN;
    const R log_mass = std::log(row[kMass]), logsumexp = row[kPeak] + log_mass;
    slopes = {row[kPeak], softmax_factor(logsumexp) / row[kMass], smoothing - 1,
              -smoothing / row[kCount]};
    const R smoothed = smoothing > 0 ? smoothing * row[kSpread] / row[kCount] : 0;
    return (1 - smoothing) * (row[kPeak] - logit(target)) - smoothed + log_mass + z_term(logsumexp);
  }
};

}  // namespace fused_ops::math
