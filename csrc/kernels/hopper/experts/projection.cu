// The experts' first layer and its gate, from rows of x that the load gathers.
#include "kernels/common/any_gate.cuh"
#include "kernels/hopper/experts/operands.cuh"

namespace fused_ops {
namespace hopper {

template <class T_, bool kDepthIsRows_>
struct GroupedProjection {
  using T = T_;
  using Tiling = DeepTiling;
  static constexpr int kPairs = Tiling::kBoxes / 2, kTileWidth = kPairs * kBoxColumns;
  static constexpr bool kDepthIsRows = kDepthIsRows_;
  static_assert(Tiling::kRows == GatheredRows::kSize);
  using Weights = ExpertWeights<kDepthIsRows>;

  GatheredRows input;
  Weights weights[2];  // For the two boxes of a Packing.
  Array<RaggedMap, 2> projections;
  RaggedMap product;
  const uint16_t* biases[2];  // Or null.
  int64_t bias_stride;
  int bias_columns;
  cuda::AnyGate gate;
  Packing packing;
  bool keeps_projections;

  static GroupedProjection of(const Routing& routing, const ExpertProjection& p) {
    const auto columns = Packing::sources(p.weight.first.transposed(), p.gate.part);
    const auto weights = [&](int box) {
      return Weights::of({columns[box].transposed(), p.weight.layers, p.weight.layer_stride});
    };
    const auto biases = Packing::sources(p.bias, p.gate.part);
    return {{p.x, routing},
            {weights(0), weights(1)},
            Packing::maps(p.projections, p.gate.part),
            RaggedMap::of(p.product, kFragmentRows),
            {biases[0].data<uint16_t>(), biases[1].data<uint16_t>()},
            p.bias.row_stride,
            int(biases[0].columns),
            cuda::AnyGate::of(p.gate.options),
            {p.gate.part == GatePart::kEven},
            bool(p.projections)};
  }

  __device__ void prefetch_maps() const {
    prefetch_map(weights[0].map), prefetch_map(weights[1].map), prefetch_map(product.windows);
  }

  __device__ int column_of(int box, Corner corner) const {
    return packing.column(corner.column + box / 2 * kBoxColumns, box % 2);
  }

  __device__ Box weight_box(int box, ExpertCorner corner, int depth) const {
    return weights[box % 2].box(corner.expert, column_of(box, corner), depth);
  }

  class Epilogue {
    using Stores = Outbox<T, /*kBuffers=*/2>;

   public:
    static constexpr int kBytes = Stores::kBytes;

    __device__ Epilogue(const GroupedProjection& problem, SharedAddress buffers, Barrier)
        : problem_(problem), outbox_(buffers) {}

    __device__ __forceinline__ void prepare(ExpertCorner corner) {
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        const uint16_t* bias = problem_.biases[box % 2] + corner.expert * problem_.bias_stride;
        bias_.fetch(box, bias, problem_.column_of(box, corner), problem_.bias_columns);
      }
    }

    __device__ __forceinline__ void finish(ExpertCorner corner,
                                           typename Tiling::Accumulators& accumulators) {
      if (problem_.biases[0]) bias_.add_to(accumulators);
      FUSED_OPS_NO_UNROLL
      for (int i = 0; i < Tiling::kRowBlocks * kPairs; ++i) {
        const int row = corner.row + i / kPairs * kMmaRows;
        if (row >= corner.end) break;
        gate_and_store(row, corner.end, corner.column + i % kPairs * kBoxColumns,
                       accumulators[0][0], accumulators[0][1]);
        move_up<2>(accumulators);
      }
    }

   private:
    __device__ __forceinline__ void gate_and_store(int row, int end, int column, Fragment& first,
                                                   Fragment& second) {
      const Packing packing = problem_.packing;
      const auto box_of = [&](int k) {
        return problem_.projections[k].box(row, end, packing.column(column, k));
      };
      if (problem_.keeps_projections) store_projections(outbox_, box_of, first, second);
      if (packing.is_interleaved) separate(first, second);
      PackedFragment<T> product;
      problem_.gate.visit([&](auto gate) {
        product.fill([&](int i) { return gate.forward(first[i], second[i]); });
      });
      outbox_.send_written(problem_.product.box(row, end, column), [&](SharedAddress buffer) {
        packing.is_interleaved ? write_separated(buffer, product)
                               : write_fragment<T>(buffer, product);
      });
    }

    // Each word of the two boxes has a gate and its value. Afterwards, element i is from word i.
    static __device__ __forceinline__ void separate(Fragment& first, Fragment& second) {
      const Fragment boxes[] = {first, second};
#pragma unroll
      for (int i = 0; i < 2 * kFragmentWords; ++i) {
        first[i] = boxes[i / kFragmentWords][i % kFragmentWords * 2];
        second[i] = boxes[i / kFragmentWords][i % kFragmentWords * 2 + 1];
      }
    }

    // There, element i is in row lane / 4 + 8 (i % 2) and column 4 (i / 2) + lane % 4.
    static __device__ __forceinline__ void write_separated(SharedAddress buffer,
                                                           const PackedFragment<T>& fragment) {
      const SharedAddress own = swizzled(buffer, lane() / 4, 0) + lane() % 4 * sizeof(T);
#pragma unroll
      for (int i = 0; i < 2 * kFragmentWords; ++i) {
        const SharedAddress to = (own ^ i / 4 * 16) + i % 2 * 8 * kBoxRowBytes + i / 2 % 2 * 8;
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(to),
                     "h"(uint16_t(fragment.words[i / 2] >> i % 2 * 16))
                     : "memory");
      }
    }

    const GroupedProjection& problem_;
    Stores outbox_;
    ColumnVector<T, Tiling> bias_;
  };
};

template <class Problem>
void run_projection(Gpu gpu, const Routing& routing, const ExpertProjection& p) {
  run_gemm(gpu, Problem::of(routing, p),
           GroupedSchedule<Problem>(routing, p.product.columns, p.x.columns));
}

}  // namespace hopper

void grouped_projection(Gpu gpu, const Routing& routing, const ExpertProjection& p) {
  using namespace hopper;
  visit_weight(p.weight, [&]<class T, bool kIsColumnMajor>() {
    run_projection<GroupedProjection<T, kIsColumnMajor>>(gpu, routing, p);
  });
}

}  // namespace fused_ops
