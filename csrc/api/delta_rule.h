// The gated delta rule, token by token for any tensors, and in chunks on the tensor cores.
#pragma once

#include "core/backend.h"
#include "core/delta_rule.h"

namespace fused_ops {

void scan_tokens(Cpu, const DeltaRule& rule, const DeltaResults& results);
void scan_tokens(Gpu, const DeltaRule& rule, const DeltaResults& results);

// The rule must not normalize, and the gradients that are written have the type of the arithmetic.
// Those of g and beta have a term for each value feature, which the caller sums.
void scan_tokens_backward(Cpu, const DeltaRule& rule, const DeltaGradients& grads,
                          const DeltaScratch& scratch);
void scan_tokens_backward(Gpu, const DeltaRule& rule, const DeltaGradients& grads,
                          const DeltaScratch& scratch);

// These two need Ampere or later, and a key_scale of 1. q, k, v and the result have one 16-bit
// dtype, and consist of aligned packs of 8. So do the gradients, but that of q and k may be
// float32.
constexpr int kLargestChunkedKey = 128;
void scan_chunks(Gpu, const DeltaRule& rule, const DeltaResults& results);
void scan_chunks_backward(Gpu, const DeltaRule& rule, const DeltaGradients& grads);

}  // namespace fused_ops
