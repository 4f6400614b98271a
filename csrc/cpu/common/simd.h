// Compiles a loop once for each instruction set, and runs the best one that the CPU has.
#pragma once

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
#ifdef __x86_64__
  if (isa() == Isa::kAvx512) return with_avx512(body);
  if (isa() == Isa::kAvx2) return with_avx2(body);
#endif
  body();
}

}  // namespace fused_ops::cpu
