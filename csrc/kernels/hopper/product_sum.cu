// Several products in one sum, which is stored once: a layer with its adapters, or the gradient of
// an input that several layers share.
#include "api/lora.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"

namespace fused_ops {
namespace hopper {

template <class T_, bool kDepthIsRows_, class Tiling_>
struct ChainedProducts {
  using T = T_;
  using Tiling = Tiling_;
  using Epilogue = StoreEpilogue<ChainedProducts, T, Tiling, /*kHasBias=*/true>;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = kDepthIsRows_;

  ChainedRows<ProductSum::kMostPairs> input;
  CUtensorMap weights[ProductSum::kMostPairs], result;
  const uint16_t* bias;  // Or null.
  int width;

  static void run(Gpu gpu, const ProductSum& sum) {
    ChainedProducts problem{.input = decltype(input)::of(sum.inputs, Tiling::kRows),
                            .result = make_tensor_map(sum.result, kFragmentRows),
                            .bias = sum.bias.data<uint16_t>(),
                            .width = int(sum.result.columns)};
    for (int pair = 0; const Matrix& weight : sum.weights) {
      problem.weights[pair++] =
          make_tensor_map(kDepthIsRows ? weight.transposed() : weight, kBoxColumns);
    }
    run_gemm(gpu, problem,
             DenseSchedule<ChainedProducts>(sum.result.rows, problem.width, problem.input.depth));
  }

  __device__ void prefetch_maps() const {
    prefetch_map(input.maps[0]), prefetch_map(weights[0]), prefetch_map(result);
  }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    const auto [pair, term] = input.locate(depth);
    const int output = corner.column + box * kBoxColumns;
    return kDepthIsRows ? Box{weights[pair], term, output} : Box{weights[pair], output, term};
  }

  __device__ bool wants(Corner) const { return true; }

  __device__ Box result_box(Corner corner, int box) const {
    return {result, corner.row, corner.column + box * kBoxColumns};
  }
};

template <class T, bool kDepthIsRows>
void run_product_sum(Gpu gpu, Tile tile, const ProductSum& sum) {
  using Wide = ChainedProducts<T, kDepthIsRows, DeepTiling>;
  using Narrow = ChainedProducts<T, kDepthIsRows, PairTiling>;
  static_assert(kTileOf<Wide> == kWideSumTile && kTileOf<Narrow> == kNarrowSumTile,
                "The rule counts on these shapes.");
  tile == kWideSumTile ? Wide::run(gpu, sum) : Narrow::run(gpu, sum);
}

}  // namespace hopper

void fused_product_sum(Gpu gpu, Tile tile, const ProductSum& sum) {
  using namespace hopper;
  visit_dtype(Types<Half, BFloat16>{}, sum.result.buffer.dtype, [&]<class T>() {
    sum.weights[0].is_column_major() ? run_product_sum<T, true>(gpu, tile, sum)
                                     : run_product_sum<T, false>(gpu, tile, sum);
  });
}

}  // namespace fused_ops
