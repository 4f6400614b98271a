// Kernels for a decoding step inside a CUDA graph. Only the GPU has them, from Ampere on.
#pragma once

#include "core/backend.h"
#include "core/loop.h"

namespace fused_ops {

constexpr int kWidestHead = 256;

// All are [batch, heads, tokens, features], of one 16-bit dtype, with rows of whole 16-byte packs.
// A head of the keys and values serves consecutive heads of the queries.
struct FewQueries {
  View queries, keys, values;
  View mask;    // Optional. It has flags or terms to add, by batch, head, query and key.
  View result;  // Contiguous.
  double scale;
};

// scaled_dot_product_attention. It does not read keys and values that the mask hides from all.
void attend(Gpu gpu, const FewQueries& attention);

// A cache of [batch, heads, capacity, features], and one token for it, in whole 16-byte packs.
struct CacheAndToken {
  View cache, token;
};

// Writes both tokens at the place that `position`, an int64 on the GPU, holds.
void append_token(Gpu gpu, const CacheAndToken& keys, const CacheAndToken& values, Buffer position);

}  // namespace fused_ops
