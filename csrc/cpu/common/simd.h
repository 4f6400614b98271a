// Compiles a loop once for each instruction set, and runs the best one that the CPU has.
#pragma once

#include <cstdint>

namespace fused_ops::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Like PyTorch's own choice, it can be lowered with ATEN_CPU_CAPABILITY.
Isa isa();

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Body& body) {
  body();
}

template <class Body>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"), flatten)) void with_avx512(
    const Body& body) {
  body();
}
#endif

template <class Body>
void vectorised(const Body& body) {
  // The sanitizer checks the same accesses in each copy, and one copy compiles much sooner.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
  if (isa() == Isa::kAvx512) return with_avx512(body);
  if (isa() == Isa::kAvx2) return with_avx2(body);
#endif
  body();
}

// Calls move(i, offset) for i below `count`. The common strides get vector code of their own.
template <class Move>
void for_each_offset(int count, int64_t stride, Move move) {
  const auto run = [&](int64_t step) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) move(i, i * step);
  };
  if (stride == 1) return run(1);
  if (stride == 2) return run(2);
  if (stride == 0) return run(0);
  run(stride);
}

}  // namespace fused_ops::cpu
