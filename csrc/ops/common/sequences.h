// Arguments of the operators that run along sequences.
#pragma once

#include "api/sequences.h"
#include "ops/common/checks.h"
#include "shim/device.h"

namespace fused_ops {

// `model` is [batch, time, ...]. The result points into `cu_seqlens`, which may become a copy.
inline Sequences sequences_of(const Checks& checks, const char* name, const Tensor& model,
                              OptionalTensor& cu_seqlens) {
  const int64_t batch = model.sizes()[0], times = model.sizes()[1];
  if (!cu_seqlens) return {batch, times};
  checks.integer("cu_seqlens", *cu_seqlens);
  checks.same_device("cu_seqlens", *cu_seqlens, name, model.device());
  if (cu_seqlens->rank() != 1 || cu_seqlens->numel() < 2) {
    checks.fail("cu_seqlens must have shape [sequences + 1], but got ",
                describe(cu_seqlens->sizes()));
  }
  if (batch != 1) checks.fail("with cu_seqlens the batch must be 1, but got ", batch);
  if (!cu_seqlens->is_contiguous()) cu_seqlens = cu_seqlens->contiguous_copy(cu_seqlens->sizes());
  const Sequences sequences{cu_seqlens->numel() - 1, times, cu_seqlens->view().buffer};
  for (int64_t i = 0; model.device().is_cpu() && i <= sequences.count; ++i) {
    if (sequences.is_valid(i)) continue;
    checks.fail("cu_seqlens must rise from 0 to the ", times, " tokens, but has ",
                sequences.given_bound(i), " at index ", i);
  }
  return sequences;
}

// The CPU has refused such bounds already.
inline void mark_invalid_bounds(const Sequences& sequences, const Tensor& result) {
  if (!sequences.bounds.data || result.numel() == 0) return;
  on_gpu(result.device(), [&](auto gpu) {
    mark_invalid_bounds(gpu, sequences, result.view().buffer, result.numel());
  });
}

// Of [batch, time, heads, features], or of [batch, time, features] without `has_heads`.
inline Tokens tokens_of(const Tensor& tensor, bool has_heads = true) {
  const auto [buffer, sizes, strides] = tensor.view();
  const auto stride = [&](size_t dim) {
    return dim < sizes.size() && sizes[dim] > 1 ? strides[dim] : 0;
  };
  if (!has_heads) return {buffer, stride(0), stride(1), 0, stride(2)};
  return {buffer, stride(0), stride(1), stride(2), stride(3)};
}

}  // namespace fused_ops
