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
  static constexpr int kBuffers = 2;  // For each warp's stores. More would cost a stage.

  DenseRows input;
  CUtensorMap weights[2], product, projections[2];  // The gate's, then the value's.
  const uint16_t* biases[2];                        // Or null.
  int width;
  bool keeps_projections;

  static Forward of(const GatedProjection& p) {
    return {DenseRows::of(p.x, Tiling::kRows),
            {make_tensor_map(p.weights.gate, kBoxColumns),
             make_tensor_map(p.weights.value, kBoxColumns)},
            make_tensor_map(p.product, kFragmentRows),
            {make_tensor_map(p.projections.gate, kFragmentRows),
             make_tensor_map(p.projections.value, kFragmentRows)},
            {p.biases.gate.data<uint16_t>(), p.biases.value.data<uint16_t>()},
            int(p.product.columns),
            bool(p.projections.gate)};
  }

  __device__ void prefetch_maps() const {
    prefetch_map(input.map), prefetch_map(weights[0]), prefetch_map(weights[1]),
        prefetch_map(product);
  }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    return {weights[box % 2], corner.column + box / 2 * kBoxColumns, depth};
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
