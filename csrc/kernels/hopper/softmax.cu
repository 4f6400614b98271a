// The loss of a linear layer, with no pass over its logits. docs/losses.md has the method.
#include "kernels/common/row.cuh"
#include "kernels/hopper/numerators.cuh"

namespace fused_ops {
namespace hopper {

constexpr int kRowWarps = 4, kThreads = kRowWarps * kWarpSize, kPackWidth = 8;
using Packed = cuda::Pack<BFloat16, kPackWidth>;

__device__ __forceinline__ float to_bfloat16(float value) {
  return cuda::unpack_half<BFloat16>(cuda::pack_halves<BFloat16>(value, 0), 0);
}

// Brings all of a row's tiles to one shift.
__device__ __forceinline__ void shift_row(BFloat16* row, const TileSum* sums, float shift,
                                          int classes, int tile_width) {
  constexpr int kAtOnce = 4, kStep = kWarpSize * kPackWidth;
  FUSED_OPS_NO_UNROLL
  for (int first = lane() * kPackWidth; first < classes; first += kAtOnce * kStep) {
    Packed packs[kAtOnce];
    float drops[kAtOnce];
#pragma unroll
    for (int p = 0; p < kAtOnce; ++p) {
      const int column = first + p * kStep;
      drops[p] = column < classes ? sums[column / tile_width].shift - shift : 0;
      if (drops[p] != 0) packs[p] = cuda::load_pack<kPackWidth>(row + column);
    }
#pragma unroll
    for (int p = 0; p < kAtOnce; ++p) {
      if (drops[p] == 0) continue;
      const float factor = math::exp2_nonpositive(drops[p]);
      cuda::store_pack<kPackWidth>(row + first + p * kStep,
                                   [&](int i) { return packs[p].get(i) * factor; });
    }
  }
}

template <class Objective>
constexpr bool kIsLogProbs = std::is_same_v<Objective, math::LogProbs<float>>;

template <class Objective>
struct Finish {
  TileSums in;
  int tile_width;
  Objective objective;
  Terms<float> terms;
  RowFactors grad;
  BFloat16* numerators;
  int64_t row_stride;
  float* scales;
};

// A warp adds up a row's tiles, and gives its terms, its scale, and its target's numerator.
template <class Objective>
__global__ __launch_bounds__(kThreads) void finish_kernel(const Finish<Objective> f) {
  const int row = blockIdx.x * kRowWarps + warp();
  cuda::await_earlier_kernels();
  if (row >= f.in.rows) return;
  const TileSum* sums = f.in.of(row);
  enum { kShift, kOthers, kShiftedTiles, kMoment };
  using Sum = Array<float, 4>;
  const auto merge = [](const Sum& a, const Sum& b) {
    Sum both{fmaxf(a[kShift], b[kShift]), 0, a[kShiftedTiles] + b[kShiftedTiles]};
    const auto add = [&](const Sum& part) {
      const float drop = fmaxf(part[kShift] - both[kShift], math::kLowestPeak<float>);
      const float factor = math::exp2_nonpositive(drop), others = part[kOthers] * factor;
      both[kOthers] += others;
      both[kMoment] += part[kMoment] * factor + others * drop;
    };
    add(a), add(b);
    return both;
  };
  Sum sum{math::kLowestPeak<float>};
#pragma unroll 8
  for (int tile = lane(); tile < f.in.tiles; tile += kWarpSize) {
    const TileSum own = sums[tile];
    const float moment = kIsLogProbs<Objective> ? f.in.moments_of(row)[tile] : 0;
    sum = merge(sum, {own.shift, own.others, float(own.shift != 0), moment});
  }
  sum = cuda::combine_lanes(sum, 1, kWarpSize, merge);
  const float shift = sum[kShift], others = sum[kOthers];

  BFloat16* const numerators = f.numerators + row * f.row_stride;
  if (f.numerators && sum[kShiftedTiles] > 0) {
    shift_row(numerators, sums, shift, f.in.classes, f.tile_width);
    __syncwarp();
  }
  if (lane() > 0) return;

  const int64_t target = f.in.targets[row];
  const bool counts = f.objective.counts(target);
  if (!counts || !f.objective.is_class(target)) {
    const float value = counts ? NAN : 0;
    f.terms.store(row, {value, kIsLogProbs<Objective> ? value : float(counts)});
    if (f.numerators) f.scales[row] = value;
    return;
  }
  constexpr float kLn2 = 1 / math::kLog2E;
  const float exponent = f.in.target_exponents[row] - shift, own = exp2f(exponent);
  const float total = own + others;
  const float surprise =
      own > 1e-6f * others ? log1pf(others / own) : logf(total) - exponent * kLn2;
  float factor = 1, slope = 1;  // Of the softmax in the gradient, and of the whole gradient.
  if constexpr (kIsLogProbs<Objective>) {
    // Where the target is likely, the first form keeps a small entropy from cancelling.
    const float moment = sum[kMoment], own_moment = own > 0 ? own * exponent : 0;
    const float entropy = own > others ? surprise - kLn2 * (moment - others * exponent) / total
                                       : logf(total) - kLn2 * (moment + own_moment) / total;
    f.terms.store(row, {-surprise, entropy < 0 ? 0 : entropy});
    slope = -f.objective.inverse_temperature;
  } else {
    const float logsumexp = shift * kLn2 + logf(total);
    f.terms.store(row, {surprise + f.objective.z_term(logsumexp), 1});
    factor = f.objective.softmax_factor(logsumexp);
  }
  if (!f.numerators) return;

  // The scale carries the softmax's factor, so the target's numerator must undo that.
  if (factor == 0) factor = 1e-10f;
  const float exact = (own * (factor - 1) - others) / factor, rounded = to_bfloat16(exact);
  cuda::store_pack<1>(numerators + target, [&](int) { return rounded; });
  // It also takes the rounding away from this largest term.
  const float grad = f.grad.template of<float>(row) * slope;
  f.scales[row] = grad * factor / total * (rounded != 0 ? exact / rounded : 1);
}

struct Restore {
  float* total;
  const BFloat16 *numerators, *x;
  const float* scales;
  const int64_t* targets;
  int64_t numerator_stride, x_stride;
  int rows, classes, features;
};

// The first row with a target adds the terms of all that have it, in order. That needs no atomics.
__global__ __launch_bounds__(kThreads) void restore_kernel(const Restore r) {
  const int own = blockIdx.x, feature = (blockIdx.y * blockDim.x + threadIdx.x) * kPackWidth;
  const bool has_features = feature < r.features;
  cuda::await_earlier_kernels();
  const int64_t target = r.targets[own];
  if (target < 0 || target >= r.classes) return;

  bool has_earlier = false, has_later = false;
#pragma unroll 8
  for (int row = threadIdx.x; row < r.rows; row += blockDim.x) {
    const bool matches = r.targets[row] == target;
    has_earlier |= matches && row < own, has_later |= matches && row > own;
  }
  if (__syncthreads_or(has_earlier)) return;
  const int end = __syncthreads_or(has_later) ? r.rows : own + 1;

  Array<float, kPackWidth> lost{};
  FUSED_OPS_NO_UNROLL
  for (int first = own; first < end; first += kWarpSize) {
    const bool matches = first + lane() < end && r.targets[first + lane()] == target;
    for (uint32_t rest = __ballot_sync(~0u, matches); rest; rest &= rest - 1) {
      const int row = first + __ffs(rest) - 1;
      if (!has_features) continue;
      const float numerator =
          cuda::load_pack<1>(r.numerators + row * r.numerator_stride + target).get(0);
      const Packed x = cuda::load_pack<kPackWidth>(r.x + row * r.x_stride + feature);
#pragma unroll
      for (int i = 0; i < kPackWidth; ++i) {
        const float scaled = x.get(i) * r.scales[row];
        lost[i] += numerator * (scaled - to_bfloat16(scaled));
      }
    }
  }
  if (!has_features) return;
  float* const total = r.total + target * r.features + feature;
  const auto before = cuda::load_pack<kPackWidth>(total);
  cuda::store_pack<kPackWidth>(total, [&](int i) { return before.get(i) + lost[i]; });
}

// The weights are far larger than the cache. So reading them less pays sooner than in a projection.
constexpr int64_t kUsualTileDepth = 1536, kTallBandDepth = 4096;

template <class Tiling, class Objective>
void run_softmax(Gpu gpu, const FusedSoftmax& s, const Loss& loss, Objective objective) {
  using Problem = Numerators<Tiling, kIsLogProbs<Objective>>;
  const int rows = s.x.rows, classes = s.weight.rows;
  const int tiles = ceil_div(classes, Problem::kTileWidth);
  const auto sums = gpu.allocate(gpu.device, sizeof(TileSum) * rows * tiles);
  const auto exponents = gpu.allocate(gpu.device, sizeof(float) * rows);
  std::shared_ptr<char> moments;
  if (kIsLogProbs<Objective>) moments = gpu.allocate(gpu.device, sizeof(float) * rows * tiles);
  const TileSums out{reinterpret_cast<TileSum*>(sums.get()),
                     reinterpret_cast<float*>(moments.get()),
                     reinterpret_cast<float*>(exponents.get()),
                     loss.targets,
                     rows,
                     classes,
                     tiles};
  const int band = TileOrder::kBandHeight * (s.x.columns <= kTallBandDepth ? 2 : 1);
  const float base = math::kLog2E / (kIsLogProbs<Objective> ? loss.temperature : 1);
  run_gemm(gpu, Problem::of(s, out, base),
           DenseSchedule<Problem>(rows, classes, s.x.columns, band));
  const Finish<Objective> finish{out,
                                 Problem::kTileWidth,
                                 objective,
                                 s.terms,
                                 s.grad,
                                 s.numerators.data<BFloat16>(),
                                 s.numerators.row_stride,
                                 s.scales};
  cuda::launch(gpu, finish_kernel<Objective>, {uint32_t(ceil_div(rows, kRowWarps)), kThreads},
               finish);
}

}  // namespace hopper

void fused_softmax(Gpu gpu, const FusedSoftmax& softmax, const Loss& loss) {
  using namespace hopper;
  const bool is_deep = softmax.x.columns > kUsualTileDepth;
  loss.visit_objective<float>(softmax.weight.rows, [&](auto objective) {
    if (is_deep) return run_softmax<DeepTiling>(gpu, softmax, loss, objective);
    run_softmax<UsualTiling>(gpu, softmax, loss, objective);
  });
}

void restore_target_terms(Gpu gpu, const Matrix& total, const Matrix& numerators, const Matrix& x,
                          const float* scales, const int64_t* targets) {
  using namespace hopper;
  const Restore restore{total.data<float>(),
                        numerators.data<BFloat16>(),
                        x.data<BFloat16>(),
                        scales,
                        targets,
                        numerators.row_stride,
                        x.row_stride,
                        int(x.rows),
                        int(total.rows),
                        int(x.columns)};
  const dim3 blocks(x.rows, ceil_div(x.columns, kThreads * kPackWidth));
  cuda::launch(gpu, restore_kernel, {blocks, kThreads}, restore);
}

}  // namespace fused_ops
