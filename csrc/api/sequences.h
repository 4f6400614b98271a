// What the operators on packed sequences share.
#pragma once

#include "core/backend.h"
#include "core/sequences.h"

namespace fused_ops {

// Fills a dense result with NaN if the bounds are not valid. An error would make the host wait.
void mark_invalid_bounds(Gpu, const Sequences& sequences, Buffer result, int64_t elements);

}  // namespace fused_ops
