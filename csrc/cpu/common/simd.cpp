#include "cpu/common/simd.h"

#include <cstdlib>
#include <string_view>

#include "api/runtime.h"

namespace fused_ops::cpu {
namespace {

Isa detect() {
#ifdef __x86_64__
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view cap = setting ? setting : "";
  if (cap != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    return avx512 && cap != "avx2" ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

}  // namespace

Isa isa() {
  static const Isa best = detect();
  return best;
}

const char* isa_name() {
  constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
  return kNames[static_cast<int>(isa())];
}

}  // namespace fused_ops::cpu
