// Every schema, with the function behind it.
//
// Scripted and exported models name the public operators, and Inductor's cache names the private
// ones. So a schema never changes its meaning: add an operator with a new name instead.
#include "cpu/simd.h"
#include "kernels/runtime.h"
#include "ops/boxing.h"
#include "ops/ops.h"

namespace fused_ops {
namespace {

using boxing::boxed;

struct Binding {
  const char* name;
  const char* signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

constexpr Binding kBindings[] = {
    {"geglu", R"((Tensor x, int dim=-1, str approximate="none", str gate="second") -> Tensor)",
     boxed<ops::geglu>},
    {"swiglu", R"((Tensor x, int dim=-1, str gate="second") -> Tensor)", boxed<ops::swiglu>},
    {"glu",
     R"((Tensor x, str activation, int dim=-1, str gate="second", float? limit=None,
         float offset=0.0) -> Tensor)",
     boxed<ops::glu>},
    {"act_mul",
     "(Tensor gate, Tensor value, str activation, float? limit=None, float offset=0.0) -> Tensor",
     boxed<ops::act_mul>},
    {"welsch_loss",
     R"((Tensor input, Tensor target, float beta=1.0, str reduction="mean") -> Tensor)",
     boxed<ops::welsch_loss>},
    {"gelu_sum", R"((Tensor x, int dim=0, bool keepdim=False, str approximate="none") -> Tensor)",
     boxed<ops::gelu_sum>},
    {"broadcast_mask", "(Tensor x, Tensor mask, int src=0) -> Tensor", boxed<ops::broadcast_mask>},
    {"linear_glu",
     R"((Tensor x, Tensor weight, Tensor? bias, str activation, str gate="second") -> Tensor)",
     boxed<ops::linear_glu>},
    {"linear_act_mul",
     "(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, Tensor? value_bias,"
     " str activation) -> Tensor",
     boxed<ops::linear_act_mul>},
    {"gated_mlp",
     "(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, str activation,"
     " Tensor? gate_bias=None, Tensor? value_bias=None, Tensor? out_bias=None) -> Tensor",
     boxed<ops::gated_mlp>},

    {"_glu_backward",
     "(Tensor grad, Tensor x, str activation, int dim, str gate, float? limit, float offset)"
     " -> Tensor",
     boxed<ops::glu_backward>},
    {"_act_mul_backward",
     "(Tensor grad, Tensor gate, Tensor value, str activation, float? limit, float offset,"
     " bool needs_gate, bool needs_value) -> (Tensor, Tensor)",
     boxed<ops::act_mul_backward>},
    {"_welsch_loss_widened", "(Tensor input, Tensor target, float beta, str reduction) -> Tensor",
     boxed<ops::welsch_loss_widened>},
    {"_welsch_loss_backward",
     "(Tensor grad, Tensor input, Tensor target, float beta, str reduction, bool needs_input,"
     " bool needs_target) -> (Tensor, Tensor)",
     boxed<ops::welsch_loss_backward>},
    {"_gelu_sum_widened", "(Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<ops::gelu_sum_widened>},
    {"_gelu_sum_backward",
     "(Tensor grad, Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<ops::gelu_sum_backward>},
    {"_broadcast_mask_backward", "(Tensor grad, Tensor mask, int src) -> Tensor",
     boxed<ops::broadcast_mask_backward>},
    {"_linear_glu_training",
     "(Tensor x, Tensor weight, Tensor? bias, str activation, str gate) -> (Tensor, Tensor)",
     boxed<ops::linear_glu_training>},
    {"_linear_act_mul_training",
     "(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, Tensor? value_bias,"
     " str activation) -> (Tensor, Tensor, Tensor)",
     boxed<ops::linear_act_mul_training>},
    {"_gated_mlp_training",
     "(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, str activation,"
     " Tensor? gate_bias, Tensor? value_bias, Tensor? out_bias) -> (Tensor, Tensor, Tensor)",
     boxed<ops::gated_mlp_training>},
    {"_gated_linear_backward",
     "(Tensor grad, Tensor? out_weight, Tensor gate, Tensor value, str activation, str packing,"
     " bool needs_product, bool needs_sums) -> (Tensor, Tensor, Tensor)",
     boxed<ops::gated_linear_backward>},
    {"_projection_obstacle",
     "(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, Tensor? value_bias,"
     " bool interleaved) -> str",
     boxed<ops::projection_obstacle>},
    {"_backward_obstacle", "(Tensor grad, Tensor out_weight) -> str",
     boxed<ops::backward_obstacle>},
};

std::string cpu_build() { return cpu::isa_name(); }

std::string cuda_build() {
#ifdef FUSED_OPS_WITH_CUDA
  return cuda::build_description();
#else
  return "";
#endif
}

}  // namespace

STABLE_TORCH_LIBRARY(fused_ops, library) {
  for (const Binding& op : kBindings) library.def((std::string(op.name) + op.signature).c_str());
  library.def("_cpu_build() -> str");
  library.def("_cuda_build() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CompositeExplicitAutograd, library) {
  library.impl("_cpu_build", boxed<cpu_build>);
  library.impl("_cuda_build", boxed<cuda_build>);
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, library) {
  for (const Binding& op : kBindings) library.impl(op.name, op.kernel);
}

#ifdef FUSED_OPS_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(fused_ops, CUDA, library) {
  for (const Binding& op : kBindings) library.impl(op.name, op.kernel);
}
#endif

}  // namespace fused_ops
