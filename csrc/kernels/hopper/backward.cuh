// gated_mlp's backward as a GemmProblem. The accumulators hold the product's gradient. The epilogue
// turns them into the gradients of gate and value, and recomputes the product.
#pragma once

#include "api/linear.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"
#include "math/gated.h"

namespace fused_ops::hopper {

// Each warp has kBuffers fragments on their way to memory.
template <class T_, class Activation, class Tiling_, int kBuffers>
struct Backward {
  using T = T_;
  using Tiling = Tiling_;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = true;

  ChainedRows<2> input;  // The last layer's gradient, and then that of its adapters' `low`.
  CUtensorMap weights[2];
  CUtensorMap projections[2], grads[2], product;  // The gate's, then the value's.
  float* strip_sums[2];                           // Or null.
  int64_t strip_stride;
  int strips, width;
  bool keeps_product;

  static Backward of(const LastLayerGradient& last, const GateGradients& g) {
    const auto fragments = [](const Matrix& m) { return make_tensor_map(m, kFragmentRows); };
    return {
        ChainedRows<2>::of({{last.grad, last.low_grad}}, Tiling::kRows),
        {make_tensor_map(last.out_weight, kStageDepth), make_tensor_map(last.down, kStageDepth)},
        {fragments(g.projections.gate), fragments(g.projections.value)},
        {fragments(g.grads.gate), fragments(g.grads.value)},
        fragments(g.product),
        {g.strip_sums.gate.data<float>(), g.strip_sums.value.data<float>()},
        g.strip_sums.gate.row_stride,
        int(g.strip_sums.gate.rows),
        int(last.out_weight.columns),
        bool(g.product)};
  }

  __device__ void prefetch_maps() const { prefetch_map(input.maps[0]), prefetch_map(weights[0]); }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    const auto [is_low, term] = input.locate(depth);
    return {weights[is_low], term, corner.column + box * kBoxColumns};
  }

  class Epilogue {
   public:
    static constexpr int kBytes = Inbox<T>::kBytes + Outbox<T, kBuffers>::kBytes;

    __device__ Epilogue(const Backward& problem, SharedAddress buffers, Barrier barrier)
        : problem_(problem), inbox_(buffers, barrier), outbox_(buffers + Inbox<T>::kBytes) {}

    // The first saved gate and value travel during the multiplies.
    __device__ __forceinline__ void prepare(Corner corner) { request(corner, 0); }

    __device__ __forceinline__ void finish(Corner corner,
                                           typename Tiling::Accumulators& accumulators) {
      float2 column_sums[Tiling::kBoxes][2] = {};
      // Unrolled, this would be 90 KB of code.
      FUSED_OPS_NO_UNROLL
      for (int block = 0; block < Tiling::kRowBlocks; ++block) {
#pragma unroll
        for (int box = 0; box < Tiling::kBoxes; ++box) {
          const int fragment = block * Tiling::kBoxes + box;
          const auto [gate, value] = inbox_.receive();
          request(corner, fragment + 1);
          differentiate(fragment_corner<Tiling>(corner, fragment), gate, value,
                        accumulators[0][box], column_sums[box]);
        }
        move_up<Tiling::kBoxes>(accumulators);
      }
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        store_strip(corner.row, corner.column + box * kBoxColumns + 2 * lane(), column_sums[box]);
      }
    }

   private:
    __device__ __forceinline__ void request(Corner corner, int fragment) {
      if (fragment >= Tiling::kRowBlocks * Tiling::kBoxes) return;
      const auto [row, column] = fragment_corner<Tiling>(corner, fragment);
      inbox_.request({problem_.projections[0], row, column},
                     {problem_.projections[1], row, column});
    }

    __device__ __forceinline__ void differentiate(Corner at, const PackedFragment<T>& gate,
                                                  const PackedFragment<T>& value,
                                                  const Fragment& grad, float2 (&column_sums)[2]) {
      Array<float, 3> results[2 * kFragmentWords];
#pragma unroll
      for (int i = 0; i < 2 * kFragmentWords; ++i) {
        results[i] = math::Gate<Activation, Precision::k16, true>{}.backward_and_product(
            gate.get(i), value.get(i), grad[i]);
      }
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const SharedAddress buffer = outbox_.send({problem_.grads[k], at.row, at.column},
                                                  [&](int i) { return results[i][k]; });
        if (problem_.strip_sums[0]) add_columns<T>(buffer, column_sums[k]);
      }
      if (!problem_.keeps_product) return;
      outbox_.send({problem_.product, at.row, at.column}, [&](int i) { return results[i][2]; });
    }

    __device__ __forceinline__ void store_strip(int row, int column, float2 (&column_sums)[2]) {
      const int strip = strip_of<Tiling>(row);
      if (strip >= problem_.strips || column >= problem_.width) return;
      for (int k = 0; k < 2; ++k) {
        float* const to = problem_.strip_sums[k] + strip * problem_.strip_stride + column;
        *reinterpret_cast<float2*>(to) = column_sums[k];
      }
    }

    const Backward& problem_;
    Inbox<T> inbox_;
    Outbox<T, kBuffers> outbox_;
  };
};

}  // namespace fused_ops::hopper
