// A view of [samples, channels, positions], which is all that the kernels for images know about a
// tensor. An image's rows and columns together make its positions.
#pragma once

#include "core/loop.h"

namespace fused_ops {

struct PlaneSizes {
  int64_t samples, channels, positions;
};

// It may repeat along any dimension. So a bias is one too.
struct Planes {
  Buffer buffer;  // Its data is null for an absent tensor.
  int64_t sample_stride = 0, channel_stride = 0, position_stride = 0;

  FUSED_OPS_INLINE explicit operator bool() const { return buffer.data; }

  FUSED_OPS_INLINE int64_t offset(int64_t sample, int64_t channel, int64_t position = 0) const {
    return sample * sample_stride + channel * channel_stride + position * position_stride;
  }

  FUSED_OPS_INLINE bool is_channels_last() const { return position_stride != 1; }

  // Whether its innermost dimension consists of whole, aligned packs of `width` elements.
  bool packs_into(const PlaneSizes& sizes, int width) const {
    if (!buffer.data) return true;
    const bool is_whole =
        is_channels_last() ? channel_stride == 1 && (sizes.channels | position_stride) % width == 0
                           : (sizes.positions | channel_stride) % width == 0;
    return is_whole && sample_stride % width == 0 &&
           reinterpret_cast<uintptr_t>(buffer.data) % (width * buffer.element_size) == 0;
  }
};

}  // namespace fused_ops
