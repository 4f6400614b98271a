// The gated delta rule and its gradients, token by token.
//
// The columns of the state do not depend on each other, and once each token's u is known, neither
// do its rows. So each *scan* below takes some *lines* of one state, columns or rows, through a
// sequence, and needs no state but the present one.
//
// A scan names the tensors of which it needs a token's whole `vectors`, and those of which it needs
// one value for each line, its `scalars`. The back end's Lines then give:
//   dot(i)                         each line's product with vector number i
//   update(decay, factors, i)      lines = decay * lines + factors * vector number i
//   scalar(i), write(to, values)   one value for each line, at the present token
//   store(states, index), dot_with(states, index)   with the same lines of a stored state
//   carried                        one value for each line, which lasts from token to token
#pragma once

#include <cmath>

#include "core/delta_rule.h"

namespace fused_ops::math {

template <class R>
struct DeltaToken {
  R decay, beta;
  int64_t ended_slot;  // The slot whose chunk ends with this token, or -1.
};

// A vector that a scan reads.
struct DeltaVector {
  Tokens tokens;
  double scale = 1;
  bool is_normalized = false;
};

struct DeltaScan {
  static constexpr int kMostVectors = 3, kMostScalars = 4, kLongestLine = kLargestKey;

  DeltaRule rule;
  bool is_of_rows, is_reversed;
  int vector_count, scalar_count;
  DeltaVector vectors[kMostVectors];
  Tokens scalars[kMostScalars];
  char *first_state, *last_state;
  int key_scalars = 0;  // So many of the first scalars have key heads. A column's vectors all do.

  FUSED_OPS_INLINE int line_size() const { return is_of_rows ? rule.value_size : rule.key_size; }
  FUSED_OPS_INLINE int lines() const { return is_of_rows ? rule.key_size : rule.value_size; }

  FUSED_OPS_INLINE int vector_head(int value_head) const {
    return is_of_rows ? value_head : rule.key_head(value_head);
  }

  FUSED_OPS_INLINE int scalar_head(int i, int value_head) const {
    return i < key_scalars ? rule.key_head(value_head) : value_head;
  }

  // Within one state.
  FUSED_OPS_INLINE int element_offset(int line, int i) const {
    return is_of_rows ? line * rule.value_size + i : i * rule.value_size + line;
  }

  template <class R>
  FUSED_OPS_INLINE DeltaToken<R> token(R g, R beta, int64_t first_slot, int64_t place,
                                       int64_t length) const {
    const bool is_last = (place + 1) % kDeltaChunk == 0 || place + 1 == length;
    return {R(::exp(g)), beta, is_last ? first_slot + place / kDeltaChunk : -1};
  }

 protected:
  enum { kQ, kK };
  static DeltaVector q_of(const DeltaRule& r) { return {r.q, r.query_scale, r.normalizes}; }
  static DeltaVector k_of(const DeltaRule& r) { return {r.k, r.key_scale, r.normalizes}; }
};

// The forward. For the backward it gives no result, but Sᵀk and Sᵀq before each token's update.
struct ColumnScan : DeltaScan {
  Tokens result, predicted, remembered;
  char* checkpoints = nullptr;

  ColumnScan(const DeltaRule& r, const DeltaResults& results)
      : DeltaScan{
            r, false, false, 2, 1, {q_of(r), k_of(r)}, {r.v}, r.initial_state, results.final_state},
        result(results.result) {}

  ColumnScan(const DeltaRule& r, const DeltaGradients& grads, const DeltaScratch& scratch)
      : ColumnScan(r, {}) {
    predicted = scratch.updates, remembered = grads.g, checkpoints = scratch.checkpoints;
  }

  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Lines, class R>
  FUSED_OPS_INLINE void step(Lines& s, const DeltaToken<R>& token) const {
    const auto prediction = s.dot(kK) * token.decay;
    if (!result) s.write(predicted, prediction), s.write(remembered, s.dot(kQ) * token.decay);
    s.update(token.decay, (s.scalar(0) - prediction) * token.beta, kK);
    if (result) s.write(result, s.dot(kQ));
    if (checkpoints && token.ended_slot >= 0) s.store(checkpoints, token.ended_slot);
  }
};

// Its lines are the state's gradient. It overwrites the two tensors that the ColumnScan has left.
//
// The gradient of g is the product of the decayed state with that state's gradient. From token to
// token it changes only by terms that are at hand, and a checkpoint keeps their errors from
// growing.
struct ColumnGradientScan : DeltaScan {
  enum { kV, kPredicted, kRemembered, kGrad };
  DeltaGradients grads;
  DeltaScratch scratch;

  ColumnGradientScan(const DeltaRule& r, const DeltaGradients& grads, const DeltaScratch& scratch)
      : DeltaScan{r,
                  false,
                  true,
                  2,
                  4,
                  {q_of(r), k_of(r)},
                  {r.v, scratch.updates, grads.g, grads.result},
                  grads.final_state,
                  grads.initial_state},
        grads(grads),
        scratch(scratch) {}

  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Lines, class R>
  FUSED_OPS_INLINE void step(Lines& s, const DeltaToken<R>& token) const {
    if (token.ended_slot >= 0) s.carried = s.dot_with(scratch.checkpoints, token.ended_slot);
    const auto from_later = s.dot(kK);
    s.update(R(1), s.scalar(kGrad), kQ);
    const auto error = s.scalar(kV) - s.scalar(kPredicted), update_grad = s.dot(kK);
    const auto update = error * token.beta, v_grad = update_grad * token.beta;
    s.carried = s.carried - from_later * update + s.scalar(kRemembered) * s.scalar(kGrad) -
                s.scalar(kPredicted) * v_grad;
    s.update(token.decay, v_grad * -token.decay, kK);
    s.write(scratch.updates, update), s.write(grads.v, v_grad);
    s.write(grads.g, s.carried), s.write(grads.beta, update_grad * error);
  }
};

struct AnyRowScan : DeltaScan {
  static constexpr int kLongestLine = kLargestValue;
  enum { kGrad, kVGrad, kUpdate };
  enum { kKey, kQuery, kKeyGrad };
  DeltaGradients grads;

  AnyRowScan(const DeltaRule& r, const DeltaGradients& grads, const DeltaScratch& scratch,
             bool is_reversed)
      : DeltaScan{r,
                  true,
                  is_reversed,
                  3,
                  is_reversed ? 3 : 1,
                  {{grads.result}, {grads.v}, {scratch.updates}},
                  {r.k, r.q, grads.k},
                  is_reversed ? grads.final_state : r.initial_state,
                  nullptr,
                  2},
        grads(grads) {}
};

// Builds the state again, for the gradient of q, and that of k where k reads the state.
struct RowScan : AnyRowScan {
  RowScan(const DeltaRule& r, const DeltaGradients& grads, const DeltaScratch& scratch)
      : AnyRowScan(r, grads, scratch, /*is_reversed=*/false) {}

  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Lines, class R>
  FUSED_OPS_INLINE void step(Lines& s, const DeltaToken<R>& token) const {
    s.write(grads.k, s.dot(kVGrad) * (-token.decay * R(rule.key_scale)));
    s.update(token.decay, s.scalar(kKey) * R(rule.key_scale), kUpdate);
    s.write(grads.q, s.dot(kGrad) * R(rule.query_scale));
  }
};

// Builds the state's gradient again, for the gradient of k where k writes to the state.
struct RowGradientScan : AnyRowScan {
  RowGradientScan(const DeltaRule& r, const DeltaGradients& grads, const DeltaScratch& scratch)
      : AnyRowScan(r, grads, scratch, /*is_reversed=*/true) {}

  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Lines, class R>
  FUSED_OPS_INLINE void step(Lines& s, const DeltaToken<R>& token) const {
    s.update(R(1), s.scalar(kQuery) * R(rule.query_scale), kGrad);
    s.write(grads.k, s.scalar(kKeyGrad) + s.dot(kUpdate) * R(rule.key_scale));
    s.update(token.decay, s.scalar(kKey) * (-token.decay * R(rule.key_scale)), kVGrad);
  }
};

// Calls run(scan) for each of the backward's, in order.
template <class Run>
void for_each_backward_scan(const DeltaRule& rule, const DeltaGradients& grads,
                            const DeltaScratch& scratch, Run run) {
  run(ColumnScan(rule, grads, scratch));
  run(ColumnGradientScan(rule, grads, scratch));
  run(RowScan(rule, grads, scratch));
  run(RowGradientScan(rule, grads, scratch));
}

}  // namespace fused_ops::math
