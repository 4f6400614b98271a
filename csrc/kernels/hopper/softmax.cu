// The loss of a linear layer, with no pass over its logits. docs/losses.md has the method.
#include <cstdlib>

#include "kernels/common/row.cuh"
#include "kernels/hopper/numerators.cuh"

namespace fused_ops {
namespace hopper {

constexpr int kRowWarps = 4, kPackWidth = 8;
using Packed = cuda::Pack<BFloat16, kPackWidth>;

__device__ __forceinline__ float to_bfloat16(float value) {
  return cuda::unpack_half<BFloat16>(cuda::pack_halves<BFloat16>(value, 0), 0);
}

__device__ __forceinline__ int own_row() { return blockIdx.x * kRowWarps + warp(); }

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

struct Finish {
  TileSums in;
  int tile_width;
  math::CrossEntropy<float> entropy;
  Terms<float> terms;
  RowFactors grad;
  BFloat16* numerators;
  int64_t row_stride;
  float* scales;
};

// A warp adds up a row's tiles, and gives its loss, its scale, and its target's numerator.
__global__ __launch_bounds__(kRowWarps* kWarpSize) void finish_kernel(const Finish f) {
  const int row = own_row();
  cuda::await_earlier_kernels();
  if (row >= f.in.rows) return;
  const TileSum* sums = f.in.of(row);
  math::Summary<float> summary{math::kLowestPeak<float>};
  const auto merge = [](math::Summary<float> a, const math::Summary<float>& b) {
    const float shift = fmaxf(a[0], b[0]);
    const float others =
        a[1] * math::exp2_nonpositive(a[0] - shift) + b[1] * math::exp2_nonpositive(b[0] - shift);
    return math::Summary<float>{shift, others, a[2] + b[2]};
  };
#pragma unroll 8
  for (int tile = lane(); tile < f.in.tiles; tile += kWarpSize) {
    summary = merge(summary, {sums[tile].shift, sums[tile].others, fabsf(sums[tile].shift)});
  }
  summary = cuda::combine_lanes(summary, 1, kWarpSize, merge);
  const float shift = summary[0], others = summary[1];

  BFloat16* const numerators = f.numerators + row * f.row_stride;
  if (f.numerators && summary[2] != 0) {
    shift_row(numerators, sums, shift, f.in.classes, f.tile_width);
    __syncwarp();
  }
  if (lane() > 0) return;

  const int64_t target = f.in.targets[row];
  const bool counts = f.entropy.counts(target);
  if (!counts || !f.entropy.is_class(target)) {
    f.terms.store(row, counts ? NAN : 0, counts);
    if (f.numerators) f.scales[row] = counts ? NAN : 0;
    return;
  }
  constexpr float kLn2 = 1 / math::kLog2E;
  const float exponent = f.in.target_exponents[row] - shift, own = exp2f(exponent);
  const float total = own + others, logsumexp = shift * kLn2 + logf(total);
  const float surprise =
      own > 1e-6f * others ? log1pf(others / own) : logf(total) - exponent * kLn2;
  f.terms.store(row, surprise + f.entropy.z_term(logsumexp), true);
  if (!f.numerators) return;

  // The scale carries the softmax's factor, so the target's numerator must undo that.
  float factor = f.entropy.softmax_factor(logsumexp);
  if (factor == 0) factor = 1e-10f;
  const float exact = (own * (factor - 1) - others) / factor, rounded = to_bfloat16(exact);
  cuda::store_pack<1>(numerators + target, [&](int) { return rounded; });
  // It also takes the rounding away from this largest term.
  f.scales[row] = f.grad.of<float>(row) * factor / total * (rounded != 0 ? exact / rounded : 1);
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
__global__ __launch_bounds__(kRowWarps* kWarpSize) void restore_kernel(const Restore r) {
  const int own = own_row(), feature = (blockIdx.y * kWarpSize + lane()) * kPackWidth;
  const bool has_features = feature < r.features;
  cuda::await_earlier_kernels();
  if (own >= r.rows) return;
  const int64_t target = r.targets[own];
  if (target < 0 || target >= r.classes) return;

  Array<float, kPackWidth> lost{};
  FUSED_OPS_NO_UNROLL
  for (int first = 0; first < r.rows; first += kWarpSize) {
    const bool matches = first + lane() < r.rows && r.targets[first + lane()] == target;
    for (uint32_t rest = __ballot_sync(~0u, matches); rest; rest &= rest - 1) {
      const int row = first + __ffs(rest) - 1;
      if (row < own) return;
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

template <class Tiling>
void run_softmax(Gpu gpu, const FusedSoftmax& s, const Loss& loss) {
  using Problem = Numerators<Tiling>;
  const int rows = s.x.rows, classes = s.weight.rows;
  const int tiles = ceil_div(classes, Problem::kTileWidth);
  const auto sums = gpu.allocate(gpu.device, sizeof(TileSum) * rows * tiles);
  const auto exponents = gpu.allocate(gpu.device, sizeof(float) * rows);
  const TileSums out{reinterpret_cast<TileSum*>(sums.get()),
                     reinterpret_cast<float*>(exponents.get()),
                     loss.targets,
                     rows,
                     classes,
                     tiles};
  DenseSchedule<Problem> schedule(rows, classes, s.x.columns);
  if (const char* band = std::getenv("BAND")) schedule.order.band_rows = std::atoi(band);
  run_gemm(gpu, Problem::of(s, out), schedule);
  const Finish finish{out,    Problem::kTileWidth,           loss.over<float>(classes), s.terms,
                      s.grad, s.numerators.data<BFloat16>(), s.numerators.row_stride,   s.scales};
  cuda::launch(gpu, finish_kernel, {uint32_t(ceil_div(rows, kRowWarps)), kRowWarps * kWarpSize},
               finish);
}

using PingPongTiling = Tiling<TilingOptions{
    .consumers = 2, .warpgroups = 1, .row_blocks = 2, .boxes = 2, .cluster = 2}>;
using ThreeTiling = Tiling<TilingOptions{
    .consumers = 3, .warpgroups = 1, .row_blocks = 2, .boxes = 2, .cluster = 2}>;
using WideTiling = Tiling<TilingOptions{
    .consumers = 1, .warpgroups = 2, .row_blocks = 1, .boxes = 4, .cluster = 2}>;

}  // namespace hopper

void fused_softmax(Gpu gpu, const FusedSoftmax& softmax, const Loss& loss) {
  using namespace hopper;
  const char* tiling = std::getenv("TILING");
  if (tiling && *tiling == '3') return run_softmax<ThreeTiling>(gpu, softmax, loss);
  if (tiling && *tiling == 'w') return run_softmax<WideTiling>(gpu, softmax, loss);
  run_softmax<PingPongTiling>(gpu, softmax, loss);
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
  const dim3 blocks(ceil_div(x.rows, kRowWarps), ceil_div(x.columns, kWarpSize * kPackWidth));
  cuda::launch(gpu, restore_kernel, {blocks, kRowWarps * kWarpSize}, restore);
}

}  // namespace fused_ops
