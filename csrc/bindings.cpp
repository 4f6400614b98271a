// Joins the families' tables of operators, when the library is loaded.
#include "api/runtime.h"
#include "core/linear_plan.h"
#include "shim/library.h"

namespace fused_ops::ops {

extern const Family kCausalConv, kDeltaRule, kGatedNorm, kChannels, kMlp, kModulation, kDecoding,
    kExperts, kExpertsBackward, kGated, kLinear, kLinearBackward, kLinearLosses, kLora,
    kLoraBackward, kLosses, kMasked, kNorms, kReductions, kRotations, kWelsch, kWeightedWelsch;

namespace {

constexpr const Family* kFamilies[] = {
    &kCausalConv,   &kDeltaRule, &kGatedNorm,       &kChannels,      &kMlp,    &kModulation,
    &kDecoding,     &kExperts,   &kExpertsBackward, &kGated,         &kLinear, &kLinearBackward,
    &kLinearLosses, &kLora,      &kLoraBackward,    &kLosses,        &kMasked, &kNorms,
    &kReductions,   &kRotations, &kWelsch,          &kWeightedWelsch};

std::string cpu_build() { return cpu::isa_name(); }

#ifdef FUSED_OPS_WITH_CUDA
constexpr auto kBackends = {"CPU", "CUDA"};
std::string cuda_build() { return cuda::build_description(); }
#else
constexpr auto kBackends = {"CPU"};
std::string cuda_build() { return ""; }
#endif

constexpr Binding kWithoutTensors[] = {
    {"_pays_to_pad(int rows, int features, int width) -> bool", boxed<pays_to_pad>},
    {"_cpu_build() -> str", boxed<cpu_build>},
    {"_cuda_build() -> str", boxed<cuda_build>},
};

[[maybe_unused]] const bool kDefined = [] {
  for (const Family* family : kFamilies) define_operators(*family, kBackends);
  define_operators(kWithoutTensors, {"CompositeExplicitAutograd"});
  return true;
}();

}  // namespace
}  // namespace fused_ops::ops
