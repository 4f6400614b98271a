#include "core/experts_plan.h"

namespace fused_ops {
namespace {

constexpr int kElementsInPack = 8;
constexpr int64_t kMostGroups = 1023;  // For PyTorch's grouped product.

// While an average expert has at most this many rows, few experts need a second tile, which would
// read their weights again.
constexpr int64_t kFewRowsEach = 6;

bool has_aligned_rows(const Stack& stack) {
  const bool layers_align = stack.layer_stride > 0 && stack.layer_stride % kElementsInPack == 0;
  return suits_tma(stack.first) && (stack.layers == 1 || layers_align);
}

// What rules out every path but the last.
const char* find_obstacle(const ExpertsProblem& p) {
  const Matrix& out_weight = p.out_weight.first;
  if (out_weight.buffer.element_size != 2) return "it needs float16 or bfloat16";
  if (out_weight.rows % kElementsInPack || out_weight.columns % kElementsInPack) {
    return "it needs feature counts that are multiples of 8";
  }
  if (!has_aligned_rows(p.weight.as_stored()) || !has_aligned_rows(p.out_weight.as_stored())) {
    return "it needs weights with dense, 16-byte aligned rows or columns";
  }
  return nullptr;
}

}  // namespace

ExpertsPlan plan_experts(const ExpertsProblem& p, ExpertsKernels kernels) {
  constexpr const char* kNeedsHopper = "it needs a Hopper GPU, and a build for sm_90";
  if (const char* obstacle = find_obstacle(p)) {
    return {ExpertsPath::kEach, kernels.few_rows || kernels.hopper ? obstacle : kNeedsHopper};
  }
  const bool has_few = p.pairs <= kFewRowsEach * p.weight.layers;
  if (kernels.few_rows && has_few && !p.weight.is_column_major() &&
      !p.out_weight.is_column_major()) {
    return {ExpertsPath::kFewRows, ""};
  }
  if (kernels.hopper && p.bias.packs_into(2)) return {ExpertsPath::kHopper, ""};
  const bool is_grouped = kernels.grouped_mm && p.weight.first.buffer.dtype == DType::kBFloat16 &&
                          p.weight.layers <= kMostGroups;
  return {is_grouped ? ExpertsPath::kGroupedMm : ExpertsPath::kEach,
          kernels.hopper ? "it needs a dense, 4-byte aligned bias" : kNeedsHopper};
}

}  // namespace fused_ops
