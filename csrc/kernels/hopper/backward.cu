#include "kernels/hopper/backward.cuh"

namespace fused_ops {

namespace hopper {

static_assert(fused_strip_count(PairTiling::kRows) == PairTiling::kConsumerWarps);

// Short sums wait for their stores, so they give up a stage for more buffers.
constexpr int64_t kShortSum = 384;

template <class Problem>
void run_backward(Gpu gpu, const LastLayerGradient& last, const GateGradients& g) {
  static_assert(kTileOf<Problem> == kBackwardTile, "The rule counts on this shape.");
  const Problem problem = Problem::of(last, g);
  run_gemm(gpu, problem,
           DenseSchedule<Problem>(last.grad.rows, problem.width, problem.input.depth));
}

}  // namespace hopper

void fused_gate_gradients(Gpu gpu, const LastLayerGradient& last, const GateGradients& g) {
  using namespace hopper;
  math::visit_half_and_activation(
      last.grad.buffer.dtype, g.activation, [&]<class T, class Activation>() {
        if (last.grad.columns <= kShortSum) {
          run_backward<Backward<T, Activation, PairTiling, /*kBuffers=*/4>>(gpu, last, g);
        } else {
          run_backward<Backward<T, Activation, PairTiling, /*kBuffers=*/2>>(gpu, last, g);
        }
      });
}

}  // namespace fused_ops
