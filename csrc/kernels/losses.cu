#include "api/losses.h"
#include "kernels/common/rows.cuh"

namespace fused_ops {
namespace cuda {

// A row of logits takes many small blocks, so that one's loads overlap another's sums.
template <class T, int kPackWidth, int kPackCount, bool kHasEdges>
struct LossOperation {
  using R = RealOf<T>;
  static constexpr int kWidth = kPackWidth, kPacks = kPackCount, kColumnSums = 0;
  static constexpr int kUsualThreads = 128, kMostThreads = 128;
  using Row = cuda::Row<R, kRowResult + 1, kWidth, kPacks, kHasEdges>;
  using Held = typename Row::template Held<T>;

  __device__ __forceinline__ Held load(const Row& row) const {
    return row.template load<T>(kLogits);
  }

  __device__ __forceinline__ bool load_shared(const Row&) const { return false; }
};

// A thread holds many logits, since merging the threads' summaries is costly.
template <class T, int kWidth>
using Summarizing = LossOperation<T, kWidth, 8, (kWidth > 1)>;

template <class T, int kWidth, bool kHasEdges = (kWidth > 1)>
using Mapping = LossOperation<T, kWidth, kWidth == 1 ? 8 : 4, kHasEdges>;

template <class T, int kWidth, class Cap, class Objective>
struct LossTerms : Summarizing<T, kWidth> {
  using Base = Summarizing<T, kWidth>;
  using Base::kPacks, typename Base::Held, typename Base::R, typename Base::Row;
  static constexpr int kReductions = 1;
  static constexpr bool kOnlyReduces = true;

  Cap cap;
  Objective objective;
  const int64_t* targets;
  Terms<R> terms;
  typename Objective::Slopes* slopes;

  __device__ __forceinline__ math::MergeSummaries<Objective> merge() const { return {objective}; }

  __device__ __forceinline__ R logit(const Row& row, int64_t column) const {
    return cap(row.element(kLogits, column)).value;
  }

  __device__ __forceinline__ math::Summary<R> summarize(const Row& row, Held logits) const {
    R highest = math::kLowestPeak<R>;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!row.spans(p)) break;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) highest = ::fmax(highest, logits[p].get(i));
    }
    forget_values(logits);
    math::Summary<R> summary{cap(highest).value};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!row.spans(p)) break;
      summary[math::kCount] += kWidth;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto share = objective.share(cap(logits[p].get(i)).value, summary[math::kPeak]);
        summary[math::kMass] += share[0];
        summary[math::kSpread] += share[1];
      }
    }
    row.for_each_edge([&](int column) {
      const R value = logit(row, column), peak = ::fmax(value, math::kLowestPeak<R>);
      const auto share = objective.share(value, peak);
      summary = merge()(summary, {peak, share[0], share[1], 1});
    });
    return summary;
  }

  template <class None>
  __device__ __forceinline__ void operator()(Row& row, bool, const Held& logits, None&) const {
    math::Summary<R> summary = summarize(row, logits);
    if (!row.reduce(summary, merge(), {math::kLowestPeak<R>})) return;
    if (threadIdx.x > 0 || !row.exists()) return;
    const int64_t number = row.start(kRowNumber), target = targets[number];
    const auto read = [&](int64_t column) { return logit(row, column); };
    typename Objective::Slopes found;
    terms.store(number, objective.terms(summary, target, read, found));
    if (slopes) slopes[number] = found;
  }
};

template <class T, int kWidth, class Cap, class Objective>
struct LossGradient : Mapping<T, kWidth> {
  using Base = Mapping<T, kWidth>;
  using typename Base::Held, typename Base::R, typename Base::Row;
  static constexpr int kReductions = 0;

  Cap cap;
  Objective objective;
  const int64_t* targets;
  const typename Objective::Slopes* all_slopes;
  TermFactors grads;

  template <class None>
  __device__ __forceinline__ void operator()(Row& row, bool, const Held& logits, None&) const {
    if (!row.exists()) return;
    const int64_t number = row.start(kRowNumber);
    const int target = min(uint64_t(targets[number]), uint64_t(kWidestRow));
    const auto slopes = all_slopes[number];
    const auto grad = grads.of<R>(number);
    const bool is_zero = slopes.are_zero();
    const auto gradient = [&](R logit, bool is_target) {
      const R found = objective.gradient(slopes, cap(logit), is_target, grad);
      return is_zero ? 0 : found;
    };
    row.store(kRowResult, row.template rounded<T>(kRowResult, [&](int p, int i) {
      return gradient(logits[p].get(i), target - row.skipped() - Row::column(p) == i);
    }));
    row.for_each_edge([&](int column) {
      row.set_element(kRowResult, column, gradient(row.element(kLogits, column), column == target));
    });
  }
};

template <class T, class Result, int kWidth>
struct ScaleRows : Mapping<T, kWidth, /*kHasEdges=*/false> {
  using Base = Mapping<T, kWidth, false>;
  using typename Base::Held, typename Base::R, typename Base::Row;
  static constexpr int kReductions = 0;

  RowFactors factors;

  template <class None>
  __device__ __forceinline__ void operator()(Row& row, bool, const Held& values, None&) const {
    if (!row.exists()) return;
    const R factor = factors.of<R>(row.start(kRowNumber));
    row.store(kRowResult, row.template rounded<Result>(
                              kRowResult, [&](int p, int i) { return values[p].get(i) * factor; }));
  }
};

// Whether rows are dense, and each of the result's lies in its packs as that of the logits does.
bool align_alike(const Loop& rows, int width) {
  const Buffer &logits = rows.operands[kLogits], &result = rows.operands[kRowResult];
  if (rows.axes[0].strides[kLogits] != 1) return false;
  const auto is_alike = [&](const Axis& axis) {
    return (axis.strides[kRowResult] - axis.strides[kLogits]) % width == 0;
  };
  return !result.data ||
         ((result.data - logits.data) % kPackBytes == 0 && rows.axes[0].strides[kRowResult] == 1 &&
          std::all_of(rows.axes.begin(), rows.axes.end(), is_alike));
}

// Calls visit<T, kWidth>(cap, objective).
template <class Visitor>
void visit_logits(const Loop& rows, const Loss& loss, Visitor&& visit) {
  const auto with_cap = [&]<class T, int kWidth>() {
    math::visit_softcap<RealOf<T>>(loss.softcap, [&](auto cap) {
      loss.visit_objective<RealOf<T>>(rows.axes[0].size, [&](auto objective) {
        visit.template operator()<T, kWidth>(cap, objective);
      });
    });
  };
  visit_float(rows.operands[kLogits].dtype, [&]<class T>() {
    constexpr int kWidest = sizeof(T) == sizeof(double) ? 1 : kPackBytes / sizeof(T);
    if (align_alike(rows, kWidest)) return with_cap.template operator()<T, kWidest>();
    with_cap.template operator()<RealOf<T>, 1>();
  });
}

}  // namespace cuda

void loss_terms(Gpu gpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes) {
  const auto run = [&]<class T, int kWidth, class Cap, class O>(Cap cap, O objective) {
    auto* const own = reinterpret_cast<typename O::Slopes*>(slopes);
    const cuda::LossTerms<T, kWidth, Cap, O> op{{}, cap, objective, loss.targets, terms, own};
    cuda::for_each_row(gpu, rows, op);
  };
  cuda::visit_logits(rows, loss, run);
}

void loss_gradient(Gpu gpu, const Loop& rows, const Loss& loss, char* slopes, TermFactors grads) {
  const auto run = [&]<class T, int kWidth, class Cap, class O>(Cap cap, O objective) {
    auto* const own = reinterpret_cast<typename O::Slopes*>(slopes);
    const cuda::LossGradient<T, kWidth, Cap, O> op{{}, cap, objective, loss.targets, own, grads};
    cuda::for_each_row(gpu, rows, op);
  };
  cuda::visit_logits(rows, loss, run);
}

void scale_rows(Gpu gpu, const Loop& rows, RowFactors factors) {
  const DType from = rows.operands[0].dtype, to = rows.operands[kRowResult].dtype;
  cuda::visit_row_types</*kMixed=*/true>(rows, from, to, [&]<class T, class Result, int kWidth>() {
    cuda::for_each_row(gpu, rows, cuda::ScaleRows<T, Result, kWidth>{{}, factors});
  });
}

}  // namespace fused_ops
