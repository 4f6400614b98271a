// What a row of logits comes to, and the results and gradients that follow from that. An objective,
// such as CrossEntropy, says how to sum up a row, and what its two terms and its slopes are.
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

// Of some logits z: their peak, the sum of exp(z - peak), the objective's own sum, and their count.
// Taking all from the peak keeps a common offset from cancelling.
template <class R>
using Summary = Array<R, 4>;

enum SummaryPart { kPeak, kMass, kSpread, kCount };

// Finite, so that logits of -inf have no mass, and give no NaN.
template <class R>
constexpr R kLowestPeak = std::numeric_limits<R>::lowest();

// One logit's share of a summary's mass and spread.
template <class R>
using Share = Array<R, 2>;

template <class Objective>
struct MergeSummaries {
  const Objective& objective;

  template <class R>
  FUSED_OPS_INLINE Summary<R> operator()(const Summary<R>& a, const Summary<R>& b) const {
    const bool is_a_higher = a[kPeak] > b[kPeak];
    const Summary<R> high = is_a_higher ? a : b, low = is_a_higher ? b : a;
    const Share<R> share = objective.lowered(low, high[kPeak]);
    return {high[kPeak], high[kMass] + share[0], high[kSpread] + share[1],
            high[kCount] + low[kCount]};
  }
};

// The gradients of a row's two terms.
template <class R>
using TermGradients = Array<R, 2>;

struct Classes {
  int64_t ignore_index, classes;

  FUSED_OPS_INLINE bool counts(int64_t target) const { return target != ignore_index; }
  FUSED_OPS_INLINE bool is_class(int64_t target) const { return target >= 0 && target < classes; }
};

// A row's loss has the derivative `softmax * exp(z - peak) + uniform` by each logit z, and
// `target` more by the target's.
template <class R>
struct alignas(16) Slopes {
  R peak, softmax, target, uniform;

  // Those of an ignored row, whose gradient is zero even where a logit or `grad` is not finite.
  FUSED_OPS_INLINE bool are_zero() const { return softmax == 0 && target == 0 && uniform == 0; }
};

// Its terms are the loss, and 1 if the row counts. Its spread is the sum of z - peak.
template <class R>
struct CrossEntropy : Classes {
  using Slopes = math::Slopes<R>;

  R smoothing, z_loss;

  FUSED_OPS_INLINE Share<R> share(R logit, R peak) const {
    return {exp_nonpositive(logit - peak), logit - peak};
  }

  // The share of a whole summary, under a higher peak.
  FUSED_OPS_INLINE Share<R> lowered(const Summary<R>& part, R peak) const {
    const R drop = at_least(part[kPeak] - peak, kLowestPeak<R>);
    return {part[kMass] * exp_nonpositive(drop), part[kSpread] + part[kCount] * drop};
  }

  FUSED_OPS_INLINE R z_term(R logsumexp) const {
    return z_loss > 0 ? z_loss * logsumexp * logsumexp : 0;
  }

  // What the softmax is multiplied by in the gradient.
  FUSED_OPS_INLINE R softmax_factor(R logsumexp) const {
    return z_loss > 0 ? 1 + 2 * z_loss * logsumexp : 1;
  }

  // logit(column) reads one of the row.
  template <class Logit>
  FUSED_OPS_INLINE Array<R, 2> terms(const Summary<R>& row, int64_t target, Logit logit,
                                     Slopes& slopes) const {
    slopes = {};
    if (!counts(target)) return {};
    if (!is_class(target)) return {slopes.softmax = NAN, 1};
    const R log_mass = std::log(row[kMass]), logsumexp = row[kPeak] + log_mass;
    slopes = {row[kPeak], softmax_factor(logsumexp) / row[kMass], smoothing - 1,
              -smoothing / row[kCount]};
    const R smoothed = smoothing > 0 ? smoothing * row[kSpread] / row[kCount] : 0;
    const R picked = (1 - smoothing) * (row[kPeak] - logit(target));
    return {picked - smoothed + log_mass + z_term(logsumexp), 1};
  }

  FUSED_OPS_INLINE R gradient(const Slopes& slopes, Evaluation<R> logit, bool is_target,
                              TermGradients<R> grads) const {
    const R slope = slopes.softmax * exp_nonpositive(logit.value - slopes.peak) + slopes.uniform;
    return (is_target ? slope + slopes.target : slope) * logit.slope * grads[0];
  }
};

// Its terms are the target's log-probability and the entropy. With u = (z - peak) / temperature,
// its mass is the sum of exp(u), and its spread that of u exp(u).
template <class R>
struct LogProbs : Classes {
  struct alignas(16) Slopes {
    R peak, inverse_mass, mean, unused;  // `mean` is that of u under the softmax.

    FUSED_OPS_INLINE bool are_zero() const { return inverse_mass == 0; }
  };

  R inverse_temperature;

  // Finite, so that a logit of -inf adds 0 to the spread, and no NaN.
  FUSED_OPS_INLINE R below(R logit, R peak) const {
    const R u = (logit - peak) * inverse_temperature;
    return u < kLowestPeak<R> ? kLowestPeak<R> : u;
  }

  FUSED_OPS_INLINE Share<R> share(R logit, R peak) const {
    const R u = below(logit, peak), weight = exp_nonpositive(u);
    return {weight, weight * u};
  }

  FUSED_OPS_INLINE Share<R> lowered(const Summary<R>& part, R peak) const {
    const Share<R> own = share(part[kPeak], peak);
    return {own[0] * part[kMass], own[0] * part[kSpread] + own[1] * part[kMass]};
  }

  template <class Logit>
  FUSED_OPS_INLINE Array<R, 2> terms(const Summary<R>& row, int64_t target, Logit logit,
                                     Slopes& slopes) const {
    slopes = {};
    if (!counts(target)) return {};
    if (!is_class(target)) return {slopes.inverse_mass = NAN, NAN};
    slopes = {row[kPeak], 1 / row[kMass], row[kSpread] / row[kMass]};
    const R log_mass = std::log(row[kMass]);
    return {(logit(target) - row[kPeak]) * inverse_temperature - log_mass, log_mass - slopes.mean};
  }

  FUSED_OPS_INLINE R gradient(const Slopes& slopes, Evaluation<R> logit, bool is_target,
                              TermGradients<R> grads) const {
    const R u = below(logit.value, slopes.peak), p = exp_nonpositive(u) * slopes.inverse_mass;
    const R slope = (R(is_target) - p) * grads[0] - p * (u - slopes.mean) * grads[1];
    return slope * logit.slope * inverse_temperature;
  }
};

}  // namespace fused_ops::math
