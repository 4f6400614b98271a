// The tensors of the gated delta rule. For each token, with a state S of [keys, values]:
//   S *= exp(g);  u = beta (v - Sᵀk);  S += k uᵀ;  result = scale Sᵀq
#pragma once

#include "core/sequences.h"

namespace fused_ops {

constexpr int kDeltaChunk = 64, kLargestKey = 256, kLargestValue = 512;
constexpr double kNormalizingEps = 1e-6;

// Either all tensors are float64 or none is. A *state* is dense, in the type of the arithmetic, and
// by sequence, value head, key feature and value feature. A null one counts as zeros.
struct DeltaRule {
  Sequences sequences;
  int heads, value_heads, key_size, value_size;
  double query_scale, key_scale;  // They apply after the normalization.
  bool normalizes;
  Tokens q, k, v, g, beta;
  char* initial_state;

  FUSED_OPS_INLINE int key_head(int value_head) const { return value_head / (value_heads / heads); }

  // Where a state starts among those of sequences, or of slots.
  FUSED_OPS_INLINE int64_t state_offset(int64_t index, int value_head) const {
    return (index * value_heads + value_head) * key_size * value_size;
  }
};

struct DeltaResults {
  Tokens result;
  char* final_state;
};

// `result` and `final_state` are given, and the others are written. `q` and `k` have a head for
// each value head.
struct DeltaGradients {
  Tokens result, q, k, v, g, beta;
  char *final_state, *initial_state;
};

// What the backward's scans over single tokens pass on, in the type of the arithmetic.
struct DeltaScratch {
  Tokens updates;     // Each token's u.
  char* checkpoints;  // The state after the chunk in each slot.
};

}  // namespace fused_ops
