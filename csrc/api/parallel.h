// PyTorch's threads, for the CPU kernels.
#pragma once

#include <cstdint>
#include <functional>

namespace fused_ops::cpu {

// A thread is worth waking for this many elements.
constexpr int64_t kGrain = 1 << 14;

// Shares [0, count) among PyTorch's threads, in ranges of at least `grain`.
// shim/ defines it, which keeps torch out of the kernels.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace fused_ops::cpu
