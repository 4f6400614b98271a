#include "kernels/hopper/forward.cuh"

namespace fused_ops {
namespace hopper {

// Two consumers, whose tiles are small enough to spread a small problem over the GPU.
using SmallTiling = Tiling<TilingOptions{
    .consumers = 2, .warpgroups = 1, .row_blocks = 1, .boxes = 2, .cluster = 1}>;

template <class Problem, Tile kTile>
void run_forward(Gpu gpu, const GatedProjection& p) {
  static_assert(kTileOf<Problem> == kTile, "The rule counts on this shape.");
  const Problem problem = Problem::of(p);
  run_gemm(gpu, problem, DenseSchedule<Problem>(p.x.rows, p.product.columns, problem.input.depth));
}

}  // namespace hopper

void fused_projection(Gpu gpu, Tile tile, const GatedProjection& p) {
  using namespace hopper;
  math::visit_half_and_activation(p.x.buffer.dtype, p.activation, [&]<class T, class Activation>() {
    if (tile == kSmallTile) {
      run_forward<Forward<T, Activation, SmallTiling>, kSmallTile>(gpu, p);
    } else if (tile == kUsualTile) {
      run_forward<Forward<T, Activation, UsualTiling>, kUsualTile>(gpu, p);
    } else {
      run_forward<Forward<T, Activation, DeepTiling>, kDeepTile>(gpu, p);
    }
  });
}

}  // namespace fused_ops
