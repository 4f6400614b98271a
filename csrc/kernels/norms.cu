#include "api/norms.h"
#include "kernels/norms.cuh"

namespace fused_ops {
namespace cuda {

// kCopyRms also writes a copy of x, where kAddRms writes the sum.
enum class NormKind { kRms, kCopyRms, kAddRms, kLayer };

// W is the parameters' type. Keeping the weight from the start hides its latency, but takes
// registers.
template <NormKind kKind, class W, int kPackWidth, int kPackCount, bool kKeepsWeight>
struct NormOperation {
  using R = RealOf<W>;
  static constexpr bool kCentred = kKind == NormKind::kLayer, kAdds = kKind == NormKind::kAddRms;
  static constexpr int kWidth = kPackWidth, kPacks = kPackCount, kReductions = 1 + kCentred;
  using Row = cuda::Row<R, /*kOperands=*/4, kWidth, kPacks>;

  template <class T>
  using Held = typename Row::template Held<T>;

  Floats<R> weight, bias;
  R offset;
  math::NormOptions<R> options;

  NormOperation(const Norm& norm, const Loop& rows)
      : weight(norm.weight),
        bias(norm.bias),
        offset(norm.offset),
        options(norm.eps, rows.axes[0].size) {}

  __device__ __forceinline__ Held<W> load_shared(const Row& row) const {
    return kKeepsWeight ? row.template load<W>(weight, 1) : Held<W>{};
  }

  __device__ __forceinline__ Held<W> weight_of(const Row& row, const Held<W>& kept) const {
    return kKeepsWeight ? kept : row.template load<W>(weight, 1);
  }

  __device__ __forceinline__ R scale(R weight) const { return kCentred ? weight : offset + weight; }
};

constexpr int forward_packs(int width, int parameter_bytes) {
  return width == 1 ? 8 : width * parameter_bytes > kPackBytes ? 2 : 4;
}

// As many as fit the registers, beside the next row's and the parameters' gradients.
constexpr int backward_packs(int width) { return width == 1 ? 4 : 2; }

template <NormKind kKind, class W, int kWidth>
using ForwardOperation =
    NormOperation<kKind, W, kWidth, forward_packs(kWidth, sizeof(W)),
                  kKind <= NormKind::kCopyRms && sizeof(W) * kWidth == kPackBytes>;

template <NormKind kKind, class W, int kWidth>
using BackwardOperation =
    NormOperation<kKind, W, kWidth, backward_packs(kWidth), kKind == NormKind::kRms>;

// Other is the residual's type, or without one the result's.
template <NormKind kKind, class X, class Other, class W, int kWidth>
struct NormForward : ForwardOperation<kKind, W, kWidth> {
  using Base = ForwardOperation<kKind, W, kWidth>;
  using Base::Base, Base::kAdds, Base::kCentred, Base::kPacks, typename Base::R, typename Base::Row;
  using Result = std::conditional_t<kAdds && (sizeof(X) > sizeof(Other)), X, Other>;
  using Normalizer = math::Normalizer<R, kCentred>;
  enum Operand { kX, kResidual, kResult, kSum };
  // 1024 threads leave each 64 registers. With more, too few loads are in flight.
  static constexpr int kUsualThreads = 128, kMostThreads = kWidth > 1 ? 1024 : 512, kColumnSums = 0;

  struct Inputs {
    typename Base::template Held<X> x;
    typename Base::template Held<Other> residual;
  };

  __device__ __forceinline__ Inputs load(const Row& row) const {
    Inputs inputs{row.template load<X>(kX)};
    if constexpr (kAdds) inputs.residual = row.template load<Other>(kResidual);
    return inputs;
  }

  // What is normalized.
  static __device__ __forceinline__ auto add(const Row& row, const Inputs& in) {
    if constexpr (kAdds) {
      const auto sum = row.template rounded<Result>(
          kSum, [&](int p, int i) { return in.x[p].get(i) + in.residual[p].get(i); });
      row.store(kSum, sum);
      return sum;
    } else {
      if constexpr (kKind == NormKind::kCopyRms) row.store(kSum, in.x);
      return in.x;
    }
  }

  template <class Weight, class None>
  __device__ __forceinline__ void operator()(Row& row, const Weight& kept, const Inputs& inputs,
                                             None&) const {
    auto x = add(row, inputs);
    const auto terms = [](R centred, int, int) { return Normalizer::terms(centred); };
    Normalizer normalizer;
    R mean;
    if (!find_statistics<kCentred>(row, x, terms, this->options, normalizer, mean)) return;

    if constexpr (kCentred) forget_values(x);
    const Weight weight = this->weight_of(row, kept);
    const Weight bias = kCentred ? row.template load<W>(this->bias, 0) : Weight{};
    row.store(kResult, row.template rounded<Result>(kResult, [&](int p, int i) {
      const R scaled = normalizer.normalized(x[p].get(i) - mean) * this->scale(weight[p].get(i));
      return kCentred ? scaled + bias[p].get(i) : scaled;
    }));
  }
};

template <NormKind kKind, class X, class Grad, class W, int kWidth>
struct NormBackward : BackwardOperation<kKind, W, kWidth> {
  using Base = BackwardOperation<kKind, W, kWidth>;
  using Base::Base, Base::kAdds, Base::kCentred, Base::kPacks, typename Base::R, typename Base::Row;
  using Gradient = math::NormGradient<R, kCentred>;
  enum Operand { kX, kGrad, kSumGrad, kXGrad };
  static constexpr int kUsualThreads = 256, kMostThreads = 512, kColumnSums = 1 + kCentred;

  struct Inputs {
    typename Base::template Held<X> x, sum_grad;
    typename Base::template Held<Grad> grad;
  };

  __device__ __forceinline__ Inputs load(const Row& row) const {
    Inputs inputs{.x = row.template load<X>(kX), .grad = row.template load<Grad>(kGrad)};
    if constexpr (kAdds) inputs.sum_grad = row.template load<X>(kSumGrad);
    return inputs;
  }

  template <class Weight, class ParameterGrads>
  __device__ __forceinline__ void operator()(Row& row, const Weight& kept, const Inputs& in,
                                             ParameterGrads& parameter_grads) const {
    const Weight weight = this->weight_of(row, kept);
    const auto weighted = [&](int p, int i) {
      return in.grad[p].get(i) * this->scale(weight[p].get(i));
    };
    const auto terms = [&](R centred, int p, int i) {
      return Gradient::terms(centred, weighted(p, i));
    };
    Gradient gradient;
    R mean;
    if (!find_statistics<kCentred>(row, in.x, terms, this->options, gradient, mean) ||
        !row.exists())
      return;

    row.store(kXGrad, row.template rounded<X>(kXGrad, [&](int p, int i) {
      const R normalized = gradient.normalized(in.x[p].get(i) - mean);
      parameter_grads[0][p][i] += in.grad[p].get(i) * normalized;
      if constexpr (kCentred) parameter_grads[1][p][i] += in.grad[p].get(i);
      const R x_grad = gradient.input_grad(normalized, weighted(p, i));
      return kAdds ? x_grad + in.sum_grad[p].get(i) : x_grad;
    }));
  }
};

// Operand number `other` is the one whose dtype may differ from that of x, if kMixed.
template <template <NormKind, class, class, class, int> class Op, NormKind kKind, bool kMixed,
          class... Buffers>
void run_norm(Gpu gpu, const Loop& rows, const Norm& norm, int other, Buffers... parameter_grads) {
  const DType first = rows.operands[0].dtype, second = rows.operands[other].dtype;
  visit_row_types<kMixed>(rows, first, second, [&]<class X, class Other, int kWidth>() {
    const auto run = [&]<class W>() {
      for_each_row(gpu, rows, Op<kKind, X, Other, W, kWidth>(norm, rows), {parameter_grads...});
    };
    if constexpr (kWidth == 8) {
      if (norm.weight.dtype != DType::kFloat32 && norm.bias.dtype != DType::kFloat32) {
        return run.template operator()<X>();
      }
    }
    run.template operator()<RealOf<X>>();
  });
}

}  // namespace cuda

void norm_forward(Gpu gpu, const Loop& rows, const Norm& norm) {
  using cuda::NormForward, cuda::run_norm;
  using enum cuda::NormKind;
  if (norm.is_centred) return run_norm<NormForward, kLayer, false>(gpu, rows, norm, 2);
  if (rows.operands[1].data) return run_norm<NormForward, kAddRms, true>(gpu, rows, norm, 1);
  if (rows.operands[3].data) return run_norm<NormForward, kCopyRms, false>(gpu, rows, norm, 2);
  run_norm<NormForward, kRms, true>(gpu, rows, norm, 2);
}

void norm_backward(Gpu gpu, const Loop& rows, const Norm& norm, Buffer weight_grad,
                   Buffer bias_grad) {
  using cuda::NormBackward, cuda::run_norm;
  using enum cuda::NormKind;
  if (norm.is_centred) {
    run_norm<NormBackward, kLayer, false>(gpu, rows, norm, 1, weight_grad, bias_grad);
  } else if (rows.operands[2].data) {
    run_norm<NormBackward, kAddRms, false>(gpu, rows, norm, 1, weight_grad);
  } else {
    run_norm<NormBackward, kRms, true>(gpu, rows, norm, 1, weight_grad);
  }
}

}  // namespace fused_ops
