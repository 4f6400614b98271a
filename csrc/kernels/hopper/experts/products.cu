// The experts' products that are stored as they are.
#include "kernels/hopper/experts/operands.cuh"

namespace fused_ops {
namespace hopper {

template <class T_, bool kDepthIsRows_>
struct GroupedLinear {
  using T = T_;
  using Tiling = DeepTiling;
  using Epilogue = StoreEpilogue<GroupedLinear, T, Tiling>;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = kDepthIsRows_;

  SortedRows input;
  ExpertWeights<kDepthIsRows> weight;
  RaggedMap result;

  static void run(Gpu gpu, const Routing& routing, const Matrix& rows, const Stack& weight,
                  const Matrix& result) {
    const GroupedLinear problem{{{}, RaggedMap::of(rows, Tiling::kRows)},
                                ExpertWeights<kDepthIsRows>::of(weight),
                                RaggedMap::of(result, kFragmentRows)};
    run_gemm(gpu, problem, GroupedSchedule<GroupedLinear>(routing, result.columns, rows.columns));
  }

  __device__ void prefetch_maps() const {
    prefetch_map(input.map.windows), prefetch_map(weight.map), prefetch_map(result.windows);
  }

  __device__ Box weight_box(int box, ExpertCorner corner, int depth) const {
    return weight.box(corner.expert, corner.column + box * kBoxColumns, depth);
  }

  __device__ bool wants(ExpertCorner corner) const { return corner.row < corner.end; }

  __device__ Box result_box(ExpertCorner corner, int box) const {
    return result.box(corner.row, corner.end, corner.column + box * kBoxColumns);
  }
};

// The deep tile, on its side.
using TallTiling = Tiling<TilingOptions{
    .consumers = 1, .warpgroups = 2, .row_blocks = 2, .boxes = 2, .cluster = 2}>;

// The sorted matrix takes the weights' place. To store the result transposed, the factors swap.
template <class T_, bool kIsSwapped>
struct WeightGradient {
  using T = T_;
  using Tiling = std::conditional_t<kIsSwapped, TallTiling, DeepTiling>;
  using Epilogue = StoreEpilogue<WeightGradient, T, Tiling>;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = true;
  static_assert((kIsSwapped ? kTileWidth : Tiling::kRows) == Gathered::kSize);

  GatheredTerms<kIsSwapped> input;
  RaggedMap sorted;
  CUtensorMap result;

  static void run(Gpu gpu, const Routing& routing, const Matrix& by_token, const Matrix& sorted,
                  const Stack& result) {
    const Stack stored = result.as_stored();
    const WeightGradient problem{{by_token, routing},
                                 RaggedMap::of(sorted, kStageDepth),
                                 make_tensor_map(stored, kFragmentRows)};
    run_gemm(gpu, problem,
             PerExpertSchedule<WeightGradient>(routing, stored.first.rows, stored.first.columns));
  }

  __device__ void prefetch_maps() const { prefetch_map(sorted.windows), prefetch_map(result); }

  __device__ Box weight_box(int box, ExpertCorner corner, int depth) const {
    const int column = (kIsSwapped ? corner.row : corner.column) + box * kBoxColumns;
    return sorted.box(corner.first + depth, corner.end, column);
  }

  __device__ bool wants(ExpertCorner) const { return true; }

  __device__ Box result_box(ExpertCorner corner, int box) const {
    return {result, corner.row, corner.column + box * kBoxColumns, corner.expert};
  }
};

}  // namespace hopper

void grouped_linear(Gpu gpu, const Routing& routing, const Matrix& rows, const Stack& weight,
                    const Matrix& result) {
  using namespace hopper;
  visit_weight(weight, [&]<class T, bool kIsColumnMajor>() {
    GroupedLinear<T, kIsColumnMajor>::run(gpu, routing, rows, weight, result);
  });
}

void grouped_weight_gradient(Gpu gpu, const Routing& routing, const Matrix& by_token,
                             const Matrix& sorted, const Stack& result) {
  using namespace hopper;
  visit_weight(result, [&]<class T, bool kIsSwapped>() {
    WeightGradient<T, kIsSwapped>::run(gpu, routing, by_token, sorted, result);
  });
}

}  // namespace fused_ops
