// A layer with its activation as a GemmProblem, and the same for the gradient that goes back
// through the layer after it. The kernels choose the activation as they run.
#include "api/mlp.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"
#include "math/activations.h"

namespace fused_ops {
namespace hopper {

// x times a weight that is transposed as in F.linear, and stored by rows or by columns.
template <class T_, bool kDepthIsRows_, class Tiling_>
struct OneLayer {
  using T = T_;
  using Tiling = Tiling_;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = kDepthIsRows_;

  DenseRows input;
  CUtensorMap weight;
  int width, activation;

  static OneLayer of(const Matrix& x, const Matrix& weight, int activation) {
    return {DenseRows::of(x, Tiling::kRows),
            make_tensor_map(kDepthIsRows ? weight.transposed() : weight, kBoxColumns),
            int(weight.rows), activation};
  }

  __device__ void prefetch_maps() const { prefetch_map(input.map), prefetch_map(weight); }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    const int output = corner.column + box * kBoxColumns;
    return kDepthIsRows ? Box{weight, depth, output} : Box{weight, output, depth};
  }
};

template <class T, bool kDepthIsRows, class Tiling>
struct ActivatedLayer : OneLayer<T, kDepthIsRows, Tiling> {
  CUtensorMap result, projection;
  const uint16_t* bias;  // Or null.
  bool keeps_projection;

  static void run(Gpu gpu, const ActivatedProjection& p) {
    const ActivatedLayer problem{
        ActivatedLayer::of(p.x, p.weight, p.activation), make_tensor_map(p.result, kFragmentRows),
        make_tensor_map(p.projection, kFragmentRows), p.bias.data<uint16_t>(), bool(p.projection)};
    run_gemm(gpu, problem, DenseSchedule<ActivatedLayer>(p.x.rows, problem.width, p.x.columns));
  }

  class Epilogue {
    using Stores = Outbox<T, /*kBuffers=*/2>;

   public:
    static constexpr int kBytes = Stores::kBytes;

    __device__ Epilogue(const ActivatedLayer& problem, SharedAddress buffers, Barrier)
        : problem_(problem), outbox_(buffers) {}

    __device__ __forceinline__ void prepare(Corner corner) {
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        bias_.fetch(box, problem_.bias, corner.column + box * kBoxColumns, problem_.width);
      }
    }

    __device__ __forceinline__ void finish(Corner corner,
                                           typename Tiling::Accumulators& accumulators) {
      bias_.add_to(accumulators);
#pragma unroll
      for (int k = 0; k < Tiling::kRowBlocks * Tiling::kBoxes; ++k) {
        const Corner at = fragment_corner<Tiling>(corner, k);
        const Fragment& sums = accumulators[k / Tiling::kBoxes][k % Tiling::kBoxes];
        if (problem_.keeps_projection) {
          outbox_.send({problem_.projection, at.row, at.column}, [&](int i) { return sums[i]; });
        }
        math::visit_activation(math::Activations{}, problem_.activation, [&]<class Act>(Act) {
          outbox_.send({problem_.result, at.row, at.column},
                       [&](int i) { return Act::template value<Precision::k16>(sums[i]); });
        });
      }
    }

   private:
    const ActivatedLayer& problem_;
    Stores outbox_;
    ColumnVector<T, Tiling> bias_;
  };
};

// The accumulators hold the gradient of the activation's result. The epilogue turns that into the
// gradient of its input, sums that down the columns, and recomputes the result.
template <class T, bool kDepthIsRows, class Tiling = PairTiling>
struct ActivationGradient : OneLayer<T, kDepthIsRows, Tiling> {
  static_assert(Tiling::kBoxes == 2, "An inbox holds two fragments.");
  CUtensorMap projection, projection_grad, activated;
  float* strip_sums;  // Or null.
  int strips;
  bool keeps_activated;

  static void run(Gpu gpu, const Matrix& grad, const Matrix& weight, const ActivationGradients& g) {
    static_assert(kTileOf<ActivationGradient> == kBackwardTile, "The rule counts on this shape.");
    const auto fragments = [](const Matrix& m) { return make_tensor_map(m, kFragmentRows); };
    const ActivationGradient problem{ActivationGradient::of(grad, weight, g.activation),
                                     fragments(g.projection),
                                     fragments(g.projection_grad),
                                     fragments(g.activated),
                                     g.strip_sums.data<float>(),
                                     int(g.strip_sums.rows),
                                     bool(g.activated)};
    run_gemm(gpu, problem,
             DenseSchedule<ActivationGradient>(grad.rows, problem.width, grad.columns));
  }

  class Epilogue {
    using Stores = Outbox<T, /*kBuffers=*/2>;

   public:
    static constexpr int kBytes = Inbox<T>::kBytes + Stores::kBytes;

    __device__ Epilogue(const ActivationGradient& problem, SharedAddress buffers, Barrier barrier)
        : problem_(problem), inbox_(buffers, barrier), outbox_(buffers + Inbox<T>::kBytes) {}

    // The first saved rows travel during the multiplies.
    __device__ __forceinline__ void prepare(Corner corner) { request(corner.row, corner.column); }

    __device__ __forceinline__ void finish(Corner corner,
                                           typename Tiling::Accumulators& accumulators) {
      float2 column_sums[2] = {};
      FUSED_OPS_NO_UNROLL
      for (int block = 0; block < Tiling::kRowBlocks; ++block) {
        const int row = corner.row + block * kMmaRows;
        const auto [left, right] = inbox_.receive();
        if (block + 1 < Tiling::kRowBlocks) request(row + kMmaRows, corner.column);
        differentiate(row, corner.column, left, accumulators[0][0], column_sums[0]);
        differentiate(row, corner.column + kBoxColumns, right, accumulators[0][1], column_sums[1]);
        move_up<2>(accumulators);
      }
      const int strip = strip_of<Tiling>(corner.row);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const int column = corner.column + box * kBoxColumns + 2 * lane();
        if (strip >= problem_.strips || column >= problem_.width) continue;
        float* const to = problem_.strip_sums + int64_t{strip} * problem_.width + column;
        *reinterpret_cast<float2*>(to) = column_sums[box];
      }
    }

   private:
    __device__ __forceinline__ void request(int row, int column) {
      inbox_.request({problem_.projection, row, column},
                     {problem_.projection, row, column + kBoxColumns});
    }

    __device__ __forceinline__ void differentiate(int row, int column,
                                                  const PackedFragment<T>& projection,
                                                  const Fragment& grad, float2& column_sums) {
      PackedFragment<T> grads, values;
      math::visit_activation(math::Activations{}, problem_.activation, [&]<class Act>(Act) {
#pragma unroll
        for (int w = 0; w < kFragmentWords; ++w) {
          const auto low = Act::template evaluate<Precision::k16>(projection.get(2 * w));
          const auto high = Act::template evaluate<Precision::k16>(projection.get(2 * w + 1));
          grads.words[w] =
              cuda::pack_halves<T>(low.slope * grad[2 * w], high.slope * grad[2 * w + 1]);
          values.words[w] = cuda::pack_halves<T>(low.value, high.value);
        }
      });
      const SharedAddress buffer = outbox_.send({problem_.projection_grad, row, column}, grads);
      if (problem_.strip_sums) add_columns<T>(buffer, column_sums);
      if (problem_.keeps_activated) outbox_.send({problem_.activated, row, column}, values);
    }

    const ActivationGradient& problem_;
    Inbox<T> inbox_;
    Stores outbox_;
  };
};

// Calls visit<T, kDepthIsRows>() for this weight.
template <class Visitor>
void visit_weight(const Matrix& weight, Visitor&& visit) {
  visit_dtype(Types<Half, BFloat16>{}, weight.buffer.dtype, [&]<class T>() {
    weight.is_column_major() ? visit.template operator()<T, true>()
                             : visit.template operator()<T, false>();
  });
}

}  // namespace hopper

void fused_activated_projection(Gpu gpu, const ActivatedProjection& p) {
  using namespace hopper;
  visit_weight(p.weight, [&]<class T, bool kDepthIsRows>() {
    using Problem = ActivatedLayer<T, kDepthIsRows, UsualTiling>;
    static_assert(kTileOf<Problem> == kActivatedTile, "The rule counts on this shape.");
    Problem::run(gpu, p);
  });
}

void fused_activation_gradients(Gpu gpu, const Matrix& grad, const Matrix& out_weight,
                                const ActivationGradients& gradients) {
  using namespace hopper;
  const Matrix weight = out_weight.transposed();
  visit_weight(weight, [&]<class T, bool kDepthIsRows>() {
    ActivationGradient<T, kDepthIsRows>::run(gpu, grad, weight, gradients);
  });
}

}  // namespace fused_ops
