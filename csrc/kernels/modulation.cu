#include "api/modulation.h"
#include "kernels/norms.cuh"

namespace fused_ops {
namespace cuda {

// Each stage can do all that those before it do, but needs more registers.
enum class Stage { kNorm, kAdd, kGatedAdd };

// S is the type of the sum and the result, and W that of the modulators.
template <class S, class W, int kOperands, int kPackWidth, int kPackCount>
struct ModulatedOperation {
  using R = RealOf<S>;
  static constexpr int kWidth = kPackWidth, kPacks = kPackCount, kReductions = 2;
  using Row = cuda::Row<R, kOperands, kWidth, kPacks>;

  template <class T>
  using Held = typename Row::template Held<T>;

  R offset;
  math::NormOptions<R> options;

  ModulatedOperation(const Modulation& modulation, const Loop& rows)
      : offset(modulation.offset),
        options(modulation.eps, rows.axes[0].size, modulation.is_centred) {}
};

// As many as fit 64 registers.
template <class W, int kWidth>
constexpr int kForwardPacks = kWidth == 1                       ? 4
                              : kWidth * sizeof(W) > kPackBytes ? 2
                                                                : 3;

template <Stage kStage, class X, class S, class W, int kWidth>
struct ModulatedRow : ModulatedOperation<S, W, 7, kWidth, kForwardPacks<W, kWidth>>,
                      ModulatedForward {
  using Base = ModulatedOperation<S, W, 7, kWidth, kForwardPacks<W, kWidth>>;
  using Base::Base, typename Base::R, typename Base::Row;
  using Normalizer = math::Normalizer<R, /*kCentred=*/true>;
  static constexpr bool kAdds = kStage != Stage::kNorm;
  static constexpr int kUsualThreads = 128, kMostThreads = kWidth > 1 ? 1024 : 512, kColumnSums = 0;

  struct Inputs {
    typename Base::template Held<X> x;
    typename Base::template Held<S> residual;
    typename Base::template Held<W> gate;
  };

  __device__ __forceinline__ int load_shared(const Row&) const { return 0; }

  __device__ __forceinline__ Inputs load(const Row& row) const {
    Inputs inputs{row.template load<X>(kX)};
    if constexpr (kAdds) {
      inputs.residual = row.template load_or<S>(kResidual, 0);
      inputs.gate = row.template load_or<W>(kGate, 1);
    }
    return inputs;
  }

  // What is normalized.
  static __device__ __forceinline__ auto add(const Row& row, const Inputs& in) {
    if constexpr (kAdds) {
      const auto sum = row.template rounded<S>(kSum, [&](int p, int i) {
        return in.x[p].get(i) * in.gate[p].get(i) + in.residual[p].get(i);
      });
      row.store(kSum, sum);
      return sum;
    } else {
      return in.x;
    }
  }

  template <class None>
  __device__ __forceinline__ void operator()(Row& row, int, const Inputs& inputs, None&) const {
    auto x = add(row, inputs);
    if constexpr (kWidth == 1) x = row.has(kSum) ? x : inputs.x;  // No sum says how to round.
    if (!row.has(kResult)) return;
    const auto terms = [](R centred, int, int) { return Normalizer::terms(centred); };
    Normalizer normalizer;
    R mean;
    if (!find_statistics<true>(row, x, terms, this->options, normalizer, mean)) return;

    forget_values(x);
    const auto scale = row.template load_or<W>(kScale, 0);
    const auto shift = row.template load_or<W>(kShift, 0);
    row.store(kResult, row.template rounded<S>(kResult, [&](int p, int i) {
      const R normalized = normalizer.normalized(x[p].get(i) - mean);
      return normalized * (this->offset + scale[p].get(i)) + shift[p].get(i);
    }));
  }
};

// As many as fit the registers, beside the next row's and the modulators' gradients.
template <Stage kStage, class W, int kWidth>
constexpr int kBackwardPacks = kStage != Stage::kGatedAdd || (kWidth == 1 && sizeof(W) < 8) ? 2 : 1;

template <Stage kStage, class S, class W, int kWidth>
struct ModulatedRowGradient
    : ModulatedOperation<S, W, 8, kWidth, kBackwardPacks<kStage, W, kWidth>>,
      ModulatedBackward {
  using Base = ModulatedOperation<S, W, 8, kWidth, kBackwardPacks<kStage, W, kWidth>>;
  using Base::Base, typename Base::R, typename Base::Row;
  using Gradient = math::NormGradient<R, /*kCentred=*/true>;
  static constexpr bool kAdds = kStage != Stage::kNorm, kGates = kStage == Stage::kGatedAdd;
  static constexpr bool kSumsByGroup = true;
  static constexpr int kUsualThreads = 128, kMostThreads = kGates ? 512 : 384,
                       kColumnSums = 2 + kGates;

  struct Modulators {
    typename Base::template Held<W> scale, gate;
  };

  struct Inputs {
    typename Base::template Held<S> input, grad, sum_grad, x;
  };

  __device__ __forceinline__ Modulators load_shared(const Row& row) const {
    Modulators modulators{row.template load_or<W>(kScale, 0)};
    if constexpr (kGates) modulators.gate = row.template load_or<W>(kGate, 1);
    return modulators;
  }

  __device__ __forceinline__ Inputs load(const Row& row) const {
    Inputs inputs{row.template load_or<S>(kInput, 0), row.template load_or<S>(kGrad, 0)};
    if constexpr (kAdds) inputs.sum_grad = row.template load_or<S>(kSumGrad, 0);
    if constexpr (kGates) inputs.x = row.template load_or<S>(kX, 0);
    return inputs;
  }

  template <class Sums>
  __device__ __forceinline__ void operator()(Row& row, Modulators shared, Inputs in,
                                             Sums& sums) const {
    forget_values(shared.scale);
    const auto scaled = [&](int p, int i) {
      return in.grad[p].get(i) * (this->offset + shared.scale[p].get(i));
    };
    const auto terms = [&](R centred, int p, int i) {
      return Gradient::terms(centred, scaled(p, i));
    };
    Gradient gradient;
    R mean;
    if (!find_statistics<true>(row, in.input, terms, this->options, gradient, mean)) return;
    if (!row.exists()) return;

    forget_values(in.input), forget_values(in.grad), forget_values(shared.scale);
    R totals[Base::kPacks][kWidth];
    row.store(kInputGrad, row.template rounded<S>(kInputGrad, [&](int p, int i) {
      const R normalized = gradient.normalized(in.input[p].get(i) - mean);
      sums[kScaleGrad][p][i] += in.grad[p].get(i) * normalized;
      sums[kShiftGrad][p][i] += in.grad[p].get(i);
      const R through_norm = gradient.input_grad(normalized, scaled(p, i));
      return totals[p][i] = kAdds ? through_norm + in.sum_grad[p].get(i) : through_norm;
    }));
    if constexpr (kGates) {
      row.store(kXGrad, row.template rounded<S>(kXGrad, [&](int p, int i) {
        sums[kGateGrad][p][i] += totals[p][i] * in.x[p].get(i);
        return totals[p][i] * shared.gate[p].get(i);
      }));
    }
  }
};

// Calls visit<X, S, W, kWidth>(). Single elements take any dtypes, and only the last stage has
// them.
template <class Visitor>
void visit_modulated_types(const Loop& rows, DType x, DType sum, bool has_wide_modulators,
                           Visitor&& visit) {
  visit_row_types</*kMixed=*/true>(rows, x, sum, [&]<class X, class S, int kWidth>() {
    if constexpr (kWidth == 8) {
      if (!has_wide_modulators) return visit.template operator()<X, S, S, kWidth>();
    }
    if constexpr (sizeof(X) <= sizeof(S)) visit.template operator()<X, S, RealOf<S>, kWidth>();
  });
}

bool is_any_float32(const Loop& rows, std::initializer_list<int> operands) {
  return std::ranges::any_of(operands,
                             [&](int k) { return rows.operands[k].dtype == DType::kFloat32; });
}

}  // namespace cuda

void modulated_forward(Gpu gpu, const Loop& rows, const Modulation& modulation) {
  using namespace cuda;
  using enum ModulatedForward::Operand;
  const bool adds = rows.operands[kResidual].data;
  const DType x = rows.operands[kX].dtype, sum = adds ? rows.operands[kSum].dtype : x;
  const bool is_wide = is_any_float32(rows, {kGate, kScale, kShift});
  visit_modulated_types(rows, x, sum, is_wide, [&]<class X, class S, class W, int kWidth>() {
    if constexpr (kWidth > 1 && std::is_same_v<X, S>) {
      using Alone = ModulatedRow<Stage::kNorm, X, S, W, kWidth>;
      if (!adds) return for_each_row(gpu, rows, Alone(modulation, rows));
    }
    for_each_row(gpu, rows, ModulatedRow<Stage::kGatedAdd, X, S, W, kWidth>(modulation, rows));
  });
}

void modulated_backward(Gpu gpu, const Loop& rows, const Modulation& modulation,
                        const GroupTotals<3>& totals) {
  using namespace cuda;
  using enum ModulatedBackward::Operand;
  const auto has = [&](int k) { return rows.operands[k].data != nullptr; };
  const DType dtype = rows.operands[has(kGrad) ? kGrad : kSumGrad].dtype;
  const bool is_wide = is_any_float32(rows, {kGate, kScale});
  visit_modulated_types(rows, dtype, dtype, is_wide, [&]<class X, class S, class W, int kWidth>() {
    const auto run = [&]<Stage kStage>() {
      if constexpr (std::is_same_v<X, S>) {
        using Operation = ModulatedRowGradient<kStage, S, W, kWidth>;
        for_each_row(gpu, rows, Operation(modulation, rows), totals);
      }
    };
    if constexpr (kWidth > 1) {
      if (!has(kGate) && has(kSumGrad)) return run.template operator()<Stage::kAdd>();
      if (!has(kGate)) return run.template operator()<Stage::kNorm>();
    }
    run.template operator()<Stage::kGatedAdd>();
  });
}

}  // namespace fused_ops
