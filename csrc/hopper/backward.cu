#include "hopper/backward.cuh"

namespace fused_ops {

void fused_gate_gradients(Gpu gpu, const Matrix& grad, const Matrix& out_weight,
                          const GateGradients& gradients) {
  using namespace hopper;
  using TwoTeams =
      Tiling<TilingOptions{.teams = 2, .warpgroups = 1, .row_blocks = 2, .boxes = 2, .cluster = 2}>;
  visit_half_and_activation(
      grad.buffer.dtype, gradients.activation, [&]<class T, class Activation>() {
        using Problem = Backward<T, Activation, TwoTeams>;
        static_assert(kTileOf<Problem> == kBackwardTile, "The rule counts on this shape.");
        static_assert(fused_strip_count(TwoTeams::kRows) == TwoTeams::kTeamWarps);
        run_gemm(gpu, Problem::of(grad, out_weight, gradients), grad.rows, out_weight.columns,
                 grad.columns);
      });
}

}  // namespace fused_ops
