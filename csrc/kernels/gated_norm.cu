#include "api/gated_norm.h"
#include "kernels/norms.cuh"
#include "math/activations.h"

namespace fused_ops {
namespace cuda {

template <class T, int kOperands, int kPackWidth>
struct GatedNormOperation {
  using R = RealOf<T>;
  static constexpr int kWidth = kPackWidth, kPacks = 2, kReductions = 1;
  using Row = cuda::Row<R, kOperands, kWidth, kPacks>;
  using Held = typename Row::template Held<T>;
  using Values = Array<Array<R, kWidth>, kPacks>;

  Floats<R> weight;
  math::NormOptions<R> options;
  int activation;

  GatedNormOperation(const Loop& rows, const Norm& norm, int activation)
      : weight(norm.weight), options(norm.eps, rows.axes[0].size), activation(activation) {}

  // The weight is a T or an R. Widening it here spares a kernel for each.
  __device__ __forceinline__ Values load_shared(const Row& row) const {
    const auto widen = [](const auto& held) {
      return Values{widened<R>(held[0]), widened<R>(held[1])};
    };
    if (sizeof(T) == 2 && weight.dtype == kDTypeOf<T>)
      return widen(row.template load<T>(weight, 1));
    return widen(row.template load<R>(weight, 1));
  }

  // Calls use(pack, i, Activation{}) for each element that the thread holds.
  template <class Use>
  __device__ __forceinline__ void for_each_gate(Use use) const {
    math::visit_activation(math::Activations{}, activation, [&](auto chosen) {
#pragma unroll
      for (int i = 0; i < kPacks * kWidth; ++i) use(i / kWidth, i % kWidth, chosen);
    });
  }
};

template <class T, int kWidth>
struct GatedNormForward : GatedNormOperation<T, 3, kWidth> {
  using Base = GatedNormOperation<T, 3, kWidth>;
  using Base::Base, typename Base::R, typename Base::Row, typename Base::Values;
  using Normalizer = math::Normalizer<R, /*kCentred=*/false>;
  enum Operand { kX, kGate, kResult };
  static constexpr int kUsualThreads = 128, kMostThreads = kWidth > 1 ? 1024 : 512, kColumnSums = 0;

  struct Inputs {
    typename Base::Held x, gate;
  };

  __device__ __forceinline__ Inputs load(const Row& row) const {
    return {row.template load<T>(kX), row.template load<T>(kGate)};
  }

  template <class None>
  __device__ __forceinline__ void operator()(Row& row, Values results, Inputs in, None&) const {
    const auto terms = [](R x, int, int) { return Normalizer::terms(x); };
    Normalizer normalizer;
    R mean;
    if (!find_statistics<false>(row, in.x, terms, this->options, normalizer, mean)) return;
    forget_values(in.x);
#pragma unroll
    for (int i = 0; i < Base::kPacks * kWidth; ++i) {
      results[i / kWidth][i % kWidth] *= normalizer.normalized(in.x[i / kWidth].get(i % kWidth));
    }
    this->for_each_gate([&]<class Activation>(int p, int i, Activation) {
      results[p][i] *= Activation::template value<kPrecisionOf<T>>(in.gate[p].get(i));
    });
    row.store(kResult,
              row.template rounded<T>(kResult, [&](int p, int i) { return results[p][i]; }));
  }
};

template <class T, int kWidth>
struct GatedNormBackward : GatedNormOperation<T, 5, kWidth> {
  using Base = GatedNormOperation<T, 5, kWidth>;
  using Base::Base, typename Base::R, typename Base::Row, typename Base::Values;
  using Gradient = math::NormGradient<R, /*kCentred=*/false>;
  enum Operand { kX, kGate, kGrad, kXGrad, kGateGrad };
  static constexpr int kUsualThreads = 128, kMostThreads = 384, kColumnSums = 1;

  struct Inputs {
    typename Base::Held x, gate, grad;
  };

  __device__ __forceinline__ Inputs load(const Row& row) const {
    return {row.template load<T>(kX), row.template load<T>(kGate), row.template load<T>(kGrad)};
  }

  template <class Sums>
  __device__ __forceinline__ void operator()(Row& row, const Values& weight, const Inputs& in,
                                             Sums& weight_grad) const {
    Values by_value, by_slope;  // The result's gradient times the activation, and times its slope.
    this->for_each_gate([&]<class Activation>(int p, int i, Activation) {
      const auto gate = Activation::template evaluate<kPrecisionOf<T>>(in.gate[p].get(i));
      by_value[p][i] = in.grad[p].get(i) * gate.value;
      by_slope[p][i] = in.grad[p].get(i) * gate.slope;
    });
    const auto terms = [&](R x, int p, int i) {
      return Gradient::terms(x, by_value[p][i] * weight[p][i]);
    };
    Gradient gradient;
    R mean;
    if (!find_statistics<false>(row, in.x, terms, this->options, gradient, mean)) return;
    if (!row.exists()) return;
    const auto normalized = [&](int p, int i) { return gradient.normalized(in.x[p].get(i)); };
    row.store(kGateGrad, row.template rounded<T>(kGateGrad, [&](int p, int i) {
      return by_slope[p][i] * weight[p][i] * normalized(p, i);
    }));
    row.store(kXGrad, row.template rounded<T>(kXGrad, [&](int p, int i) {
      weight_grad[0][p][i] += by_value[p][i] * normalized(p, i);
      return gradient.input_grad(normalized(p, i), by_value[p][i] * weight[p][i]);
    }));
  }
};

template <template <class, int> class Op, class... Buffers>
void run_gated_norm(Gpu gpu, const Loop& rows, const Norm& norm, int activation, Buffers... sums) {
  const DType x = rows.operands[0].dtype, gate = rows.operands[1].dtype;
  visit_row_types</*kMixed=*/false>(rows, x, gate, [&]<class T, class, int kWidth>() {
    for_each_row(gpu, rows, Op<T, kWidth>(rows, norm, activation), {sums...});
  });
}

}  // namespace cuda

void gated_norm_forward(Gpu gpu, const Loop& rows, const Norm& norm, int activation) {
  cuda::run_gated_norm<cuda::GatedNormForward>(gpu, rows, norm, activation);
}

void gated_norm_backward(Gpu gpu, const Loop& rows, const Norm& norm, int activation,
                         Buffer weight_grad) {
  cuda::run_gated_norm<cuda::GatedNormBackward>(gpu, rows, norm, activation, weight_grad);
}

}  // namespace fused_ops
