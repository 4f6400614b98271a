// How linear_cross_entropy cuts its rows into chunks. It is plain C++, so that it can be tested
// without a GPU.
#pragma once

#include "core/matrix.h"

namespace fused_ops {

constexpr int64_t kMostLogitBytes = 1 << 30;

struct LossPlan {
  int64_t rows;        // The rows in a chunk. The last chunk may have fewer.
  int64_t row_stride;  // Of a chunk's logits.
  bool is_fused;       // Whether the softmax is in the Hopper kernel's epilogue.
};

// `may_fuse` says whether the device and the loss's options allow that.
LossPlan plan_loss(const Matrix& x, const Matrix& weight, const Matrix& bias, bool is_cpu,
                   bool may_fuse);

}  // namespace fused_ops
