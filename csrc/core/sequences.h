// The sequences that a recurrence runs along, and their tokens' place in a tensor.
#pragma once

#include "core/loop.h"

namespace fused_ops {

// A view of [batch, time, heads, features]. A tensor without heads or features has a stride of 0.
struct Tokens {
  Buffer buffer;  // Its data is null for an absent tensor.
  int64_t batch_stride = 0, time_stride = 0, head_stride = 0, feature_stride = 0;

  FUSED_OPS_INLINE explicit operator bool() const { return buffer.data; }

  FUSED_OPS_INLINE int64_t offset(int64_t batch, int64_t time, int64_t head = 0,
                                  int64_t feature = 0) const {
    return batch * batch_stride + time * time_stride + head * head_stride +
           feature * feature_stride;
  }

  // Whether each head's features start an aligned run of packs of `width` elements.
  bool aligns_to(int width) const {
    const auto address = reinterpret_cast<uintptr_t>(buffer.data);
    return feature_stride == 1 && (batch_stride | time_stride | head_stride) % width == 0 &&
           address % (width * buffer.element_size) == 0;
  }
};

struct Sequence {
  int64_t index, batch, start, length;  // `start` is its first token's time.
};

// Up to a fixed number of one sequence's tokens. Even an empty sequence has one chunk.
struct Chunk {
  Sequence sequence;
  int64_t first;  // Counted from the sequence's start.
  int size;

  FUSED_OPS_INLINE bool exists() const { return first == 0 || size > 0; }
  FUSED_OPS_INLINE int64_t time() const { return sequence.start + first; }
};

// Either each item of the batch is a sequence, or the one item holds packed sequences.
//
// The host cannot read where packed sequences start, so it does not know their number of chunks.
// Each sequence therefore gets enough *slots* for any alignment, and some slots stay unused.
struct Sequences {
  int64_t count, times;
  Buffer bounds;  // Null, or the count + 1 dense integers of `cu_seqlens`.

  FUSED_OPS_INLINE int64_t given_bound(int64_t index) const {
    return bounds.dtype == DType::kInt32 ? reinterpret_cast<const int32_t*>(bounds.data)[index]
                                         : reinterpret_cast<const int64_t*>(bounds.data)[index];
  }

  // Whether bound number `index` lets the bounds rise from 0 to the number of tokens.
  FUSED_OPS_INLINE bool is_valid(int64_t index) const {
    const int64_t own = given_bound(index);
    return (index > 0 ? given_bound(index - 1) <= own : own == 0) &&
           (index < count || own == times);
  }

  // It lies within the tensors even if the bounds are not valid.
  FUSED_OPS_INLINE Sequence at(int64_t index) const {
    if (!bounds.data) return {index, index, 0, times};
    const int64_t start = bound(index), end = bound(index + 1);
    return {index, 0, start, end > start ? end - start : 0};
  }

  FUSED_OPS_INLINE int64_t slots(int chunk_size) const {
    return bounds.data ? times / chunk_size + count : count * slots_of_item(chunk_size);
  }

  FUSED_OPS_INLINE int64_t first_slot(int64_t index, int chunk_size) const {
    return bounds.data ? bound(index) / chunk_size + index : index * slots_of_item(chunk_size);
  }

  FUSED_OPS_INLINE Chunk chunk_in(int64_t slot, int chunk_size) const {
    int64_t index = bounds.data ? 0 : uint32_t(slot) / uint32_t(slots_of_item(chunk_size));
    for (int64_t end = bounds.data ? count : 0; index + 1 < end;) {
      const int64_t middle = (index + end) / 2;
      (first_slot(middle, chunk_size) <= slot ? index : end) = middle;
    }
    const Sequence sequence = at(index);
    const int64_t first = (slot - first_slot(index, chunk_size)) * chunk_size;
    const int64_t left = first < 0 || first > sequence.length ? 0 : sequence.length - first;
    return {sequence, first, int(left < chunk_size ? left : chunk_size)};
  }

 private:
  FUSED_OPS_INLINE int64_t bound(int64_t index) const {
    const int64_t given = given_bound(index);
    return given < 0 ? 0 : given > times ? times : given;
  }

  FUSED_OPS_INLINE int64_t slots_of_item(int chunk_size) const {
    return times > 0 ? (times + chunk_size - 1) / chunk_size : 1;
  }
};

}  // namespace fused_ops
