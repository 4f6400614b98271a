// The backward of the experts' last layer and of their gate. The accumulators hold the product's
// gradient before its score. The epilogue recomputes the product, and so needs no expert's output.
#include "kernels/common/any_gate.cuh"
#include "kernels/common/floats.cuh"
#include "kernels/hopper/experts/operands.cuh"

namespace fused_ops {
namespace hopper {

// Where the gates and values of a fragment's word lie, in two boxes in which they alternate.
__device__ __forceinline__ SharedAddress interleaved_address(SharedAddress boxes, int word) {
  const SharedAddress own = swizzled(boxes, lane() / 4, lane() % 4 / 2) + lane() % 2 * 8;
  return (own ^ word / 2 % 4 * 32) + word % 2 * 8 * kBoxRowBytes + word / 8 * kFragmentBytes;
}

// The low halves of two words, then their high halves. It is its own inverse.
__device__ __forceinline__ uint2 transposed_halves(uint32_t a, uint32_t b) {
  return {__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632)};
}

template <class T>
__device__ __forceinline__ cuda::Pair<PackedFragment<T>> read_interleaved(SharedAddress boxes) {
  cuda::Pair<PackedFragment<T>> both;
#pragma unroll
  for (int w = 0; w < kFragmentWords; ++w) {
    uint2 words;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(interleaved_address(boxes, w))
                 : "memory");
    words = transposed_halves(words.x, words.y);
    both.first.words[w] = words.x, both.second.words[w] = words.y;
  }
  return both;
}

// Writes one of the two boxes.
template <class T>
__device__ __forceinline__ void write_interleaved(SharedAddress buffer, int box,
                                                  const PackedFragment<T>& gate,
                                                  const PackedFragment<T>& value) {
  constexpr int kWords = kFragmentWords / 2;
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    const uint2 words =
        transposed_halves(gate.words[box * kWords + w], value.words[box * kWords + w]);
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(interleaved_address(buffer, w)),
                 "r"(words.x), "r"(words.y)
                 : "memory");
  }
}

template <class T_, bool kDepthIsRows_>
struct GroupedGateGradients {
  using T = T_;
  using Tiling = PairTiling;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = kDepthIsRows_;
  static_assert(Tiling::kRows == GatheredRows::kSize && kTileWidth % kColumnsInPartialSum == 0);

  GatheredRows input;
  ExpertWeights<kDepthIsRows> weight;
  Array<RaggedMap, 2> projections, grads;
  RaggedMap scaled_product;
  cuda::Floats<float> scores;
  float* partial_sums;  // Or null.
  int sums_in_row;
  cuda::AnyGate gate;
  Packing packing;
  bool keeps_product;

  static GroupedGateGradients of(const Routing& routing, const ExpertGateGradients& g) {
    return {{g.grad, routing},
            ExpertWeights<kDepthIsRows>::of(g.out_weight),
            Packing::maps(g.projections, g.gate.part),
            Packing::maps(g.projections_grad, g.gate.part),
            RaggedMap::of(g.scaled_product, kFragmentRows),
            g.scores,
            g.partial_sums.data<float>(),
            int(g.partial_sums.columns),
            cuda::AnyGate::of(g.gate.options),
            {g.gate.part == GatePart::kEven},
            bool(g.scaled_product)};
  }

  __device__ void prefetch_maps() const { prefetch_map(weight.map); }

  __device__ Box weight_box(int box, ExpertCorner corner, int depth) const {
    return weight.box(corner.expert, corner.column + box * kBoxColumns, depth);
  }

  class Epilogue {
    using Stores = Outbox<T, /*kBuffers=*/2>;
    static constexpr int kFragments = Tiling::kRowBlocks * Tiling::kBoxes;
    static constexpr int kBoxesInSum = kColumnsInPartialSum / kBoxColumns;

   public:
    static constexpr int kBytes = Inbox<T>::kBytes + Stores::kBytes;

    __device__ Epilogue(const GroupedGateGradients& problem, SharedAddress buffers, Barrier barrier)
        : problem_(problem), inbox_(buffers, barrier), outbox_(buffers + Inbox<T>::kBytes) {}

    // The first saved gate and value travel during the multiplies.
    __device__ __forceinline__ void prepare(ExpertCorner corner) {
      request(corner, 0);
      scores_.fetch(corner.row, [&](int row) {
        return row < corner.end ? problem_.scores.get(problem_.input.pair_of_row[row]) : 0;
      });
    }

    __device__ __forceinline__ void finish(ExpertCorner corner,
                                           typename Tiling::Accumulators& accumulators) {
      Array<float, 2> sums{};  // For this thread's two rows.
      FUSED_OPS_NO_UNROLL
      for (int fragment = 0; has(corner, fragment); ++fragment) {
        const auto [gate, value] = problem_.packing.is_interleaved
                                       ? read_interleaved<T>(inbox_.await_buffers())
                                       : inbox_.receive();
        request(corner, fragment + 1);
        differentiate(corner, fragment, gate, value, accumulators[0][0], sums);
        move_up<1>(accumulators);
        if (fragment % kBoxesInSum == kBoxesInSum - 1) {
          store_sums(fragment_corner<Tiling>(corner, fragment), corner.end, sums);
          sums = {};
        }
      }
    }

   private:
    static __device__ __forceinline__ bool has(ExpertCorner corner, int fragment) {
      return fragment < kFragments && fragment_corner<Tiling>(corner, fragment).row < corner.end;
    }

    __device__ __forceinline__ Box packed_box(const Array<RaggedMap, 2>& maps, int box, Corner at,
                                              int end) const {
      return maps[box].box(at.row, end, problem_.packing.column(at.column, box));
    }

    __device__ __forceinline__ void request(ExpertCorner corner, int fragment) {
      if (!has(corner, fragment)) return;
      const Corner at = fragment_corner<Tiling>(corner, fragment);
      inbox_.request(packed_box(problem_.projections, 0, at, corner.end),
                     packed_box(problem_.projections, 1, at, corner.end));
    }

    __device__ __forceinline__ void differentiate(ExpertCorner corner, int fragment,
                                                  const PackedFragment<T>& gates,
                                                  const PackedFragment<T>& values,
                                                  const Fragment& grad, Array<float, 2>& sums) {
      const int block = fragment / Tiling::kBoxes;
      const float scores[] = {scores_.at(block, 0), scores_.at(block, 1)};
      PackedFragment<T> results[3];  // The gate's gradient, the value's, the scaled product.
      // In halves, since the compiler keeps all that the activations share in registers.
#pragma unroll
      for (int first = 0; first < kFragmentWords; first += kFragmentWords / 2) {
        problem_.gate.visit([&](auto gate) {
#pragma unroll
          for (int w = first; w < first + kFragmentWords / 2; ++w) {
            Array<float, 3> each[2];
#pragma unroll
            for (int k = 0; k < 2; ++k) {
              const int i = 2 * w + k;
              each[k] =
                  gate.backward_and_product(gates.get(i), values.get(i), grad[i] * scores[w % 2]);
              sums[w % 2] += each[k][2] * grad[i];
              each[k][2] *= scores[w % 2];
            }
#pragma unroll
            for (int r = 0; r < 3; ++r)
              results[r].words[w] = cuda::pack_halves<T>(each[0][r], each[1][r]);
          }
        });
      }

      const Corner at = fragment_corner<Tiling>(corner, fragment);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        outbox_.send_written(packed_box(problem_.grads, box, at, corner.end),
                             [&](SharedAddress to) {
                               problem_.packing.is_interleaved
                                   ? write_interleaved<T>(to, box, results[0], results[1])
                                   : write_fragment<T>(to, results[box]);
                             });
      }
      if (!problem_.keeps_product) return;
      outbox_.send_written(problem_.scaled_product.box(at.row, corner.end, at.column),
                           [&](SharedAddress to) { write_fragment<T>(to, results[2]); });
    }

    __device__ __forceinline__ void store_sums(Corner at, int end, Array<float, 2> sums) const {
      sums = {row_sum(sums[0]), row_sum(sums[1])};
      const int row = at.row + row_of(lane() % 2), column = at.column / kColumnsInPartialSum;
      if (lane() % 4 >= 2 || row >= end || column >= problem_.sums_in_row) return;
      problem_.partial_sums[int64_t{row} * problem_.sums_in_row + column] =
          lane() % 2 ? sums[1] : sums[0];
    }

    const GroupedGateGradients& problem_;
    Inbox<T> inbox_;
    Stores outbox_;
    RowVector<float, Tiling> scores_;
  };
};

template <class Problem>
void run_gate_gradients(Gpu gpu, const Routing& routing, const ExpertGateGradients& g) {
  run_gemm(gpu, Problem::of(routing, g),
           GroupedSchedule<Problem>(routing, g.out_weight.first.columns, g.grad.columns));
}

}  // namespace hopper

void grouped_gate_gradients(Gpu gpu, const Routing& routing, const ExpertGateGradients& g) {
  using namespace hopper;
  visit_weight(g.out_weight.transposed(), [&]<class T, bool kIsColumnMajor>() {
    run_gate_gradients<GroupedGateGradients<T, kIsColumnMajor>>(gpu, routing, g);
  });
}

}  // namespace fused_ops
