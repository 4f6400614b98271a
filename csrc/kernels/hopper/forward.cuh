// act(x Wg' + bg) * (x Wv' + bv) as a GemmProblem. A tile's weight boxes alternate between
// gate and value, so each thread holds both factors of its products.
#pragma once

#include "api/linear.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"
#include "math/gated.h"

namespace fused_ops::hopper {

template <class T_, class Activation, class Tiling_>
struct Forward {
  using T = T_;
  using Tiling = Tiling_;
  static constexpr int kPairs = Tiling::kBoxes / 2, kTileWidth = kPairs * kBoxColumns;
  static constexpr bool kDepthIsRows = false;
  // The buffers for each warp's stores. More would take the shared memory of a stage.
  static constexpr int kBuffers = 2;

  ChainedRows<2> input;  // x, and then any adapters' `low`.
  // Each pair has the gate's, then the value's. The weights have a pair for each input.
  CUtensorMap weights[2][2], product, projections[2];
  int first_ranks[2];         // Where each one's adapters begin in `low`.
  const uint16_t* biases[2];  // Or null.
  int width;
  bool keeps_projections;

  static Forward of(const GatedProjection& p) {
    const auto boxes = [](const Matrix& m) { return make_tensor_map(m, kBoxColumns); };
    const auto fragments = [](const Matrix& m) { return make_tensor_map(m, kFragmentRows); };
    // A layer without adapters reads the other's beyond their edge, where TMA gives zeros.
    const auto [gate, value] = p.ups;
    const bool has_gate = gate.columns > 0, has_value = value.columns > 0;
    const int beyond = round_up(p.low.columns, kStageDepth);
    return {ChainedRows<2>::of({{p.x, p.low}}, Tiling::kRows),
            {{boxes(p.weights.gate), boxes(p.weights.value)},
             {boxes(has_gate ? gate : value), boxes(has_value ? value : gate)}},
            fragments(p.product),
            {fragments(p.projections.gate), fragments(p.projections.value)},
            {has_gate ? 0 : beyond, has_value ? int(gate.columns) : beyond},
            {p.biases.gate.data<uint16_t>(), p.biases.value.data<uint16_t>()},
            int(p.product.columns),
            bool(p.projections.gate)};
  }

  __device__ void prefetch_maps() const {
    prefetch_map(input.maps[0]), prefetch_map(weights[0][0]), prefetch_map(weights[0][1]),
        prefetch_map(product);
  }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    const auto [is_low, term] = input.locate(depth);
    return {weights[is_low][box % 2], corner.column + box / 2 * kBoxColumns,
            is_low ? term - first_ranks[box % 2] : term};
  }

  class Epilogue {
   public:
    static constexpr int kBytes = Outbox<T, kBuffers>::kBytes;

    __device__ Epilogue(const Forward& problem, SharedAddress buffers, Barrier)
        : problem_(problem), outbox_(buffers) {}

    __device__ __forceinline__ void prepare(Corner corner) {
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        const int column = corner.column + box / 2 * kBoxColumns;
        bias_.fetch(box, problem_.biases[box % 2], column, problem_.width);
      }
    }

    __device__ __forceinline__ void finish(Corner corner,
                                           typename Tiling::Accumulators& accumulators) {
      bias_.add_to(accumulators);
#pragma unroll
      for (int i = 0; i < Tiling::kRowBlocks * kPairs; ++i) {
        const int block = i / kPairs, pair = i % kPairs;
        gate_and_store(corner.row + block * kMmaRows, corner.column + pair * kBoxColumns,
                       accumulators[block][2 * pair], accumulators[block][2 * pair + 1]);
      }
    }

   private:
    __device__ __forceinline__ void gate_and_store(int row, int column, const Fragment& gate,
                                                   const Fragment& value) {
      const auto box_of = [&](int k) { return Box{problem_.projections[k], row, column}; };
      // The product comes last, so that it can take over the registers of its factors.
      if (problem_.keeps_projections) store_projections(outbox_, box_of, gate, value);
      outbox_.send({problem_.product, row, column}, [&](int i) {
        return math::Gate<Activation, Precision::k16, true>{}.forward(gate[i], value[i]);
      });
    }

    const Forward& problem_;
    Outbox<T, kBuffers> outbox_;
    ColumnVector<T, Tiling> bias_;
  };
};

}  // namespace fused_ops::hopper
