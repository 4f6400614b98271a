#include "core/linear_plan.h"

#include <algorithm>

namespace fused_ops {
namespace {

constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1024;  // TMA's coordinates have 32 bits.
constexpr int64_t kLargestStride = int64_t{1} << 38;
constexpr int kElementsInPack = 8, kSectorBytes = 32, kLineBytes = 128;

// A separate pass for the gate takes about as long as this many more terms in each sum.
constexpr double kGateDepth = 256;
constexpr int64_t kSmallTileDepth = 768, kUsualTileDepth = 2048, kBackwardDepth = 4096;
constexpr int64_t kActivatedDepth = 4096;
constexpr int kFewestBackwardWaves = 2;  // Its long epilogue needs other tiles to hide behind.

// Adding a product to another's stored result takes about as long as so many more terms. cuBLAS is
// as fast as the wide tile at this fill, and the narrow tile reaches this share of that speed.
constexpr double kSeparateTermDepth = 500, kLibraryFill = 0.95, kNarrowTileRate = 0.93;

// With few rows, short sums leave warps idle, which matters beyond one wave of blocks. A narrow
// layer with long sums leaves multiprocessors idle.
constexpr int64_t kFewRowsDepth = 512, kFewRowsWave = 3072, kFewRowsAspect = 16;

constexpr const char* kSlower = "cuBLAS is as fast at this shape";

using Factors = std::initializer_list<Matrix>;  // The left matrix, then the weights.

// What rules the kernel out, whatever its speed. `width` is the output's.
const char* find_obstacle(Factors factors, int64_t width, int multiprocessors) {
  if (multiprocessors == 0) return "it needs a Hopper GPU, and a build for sm_90";
  if (factors.begin()->buffer.element_size != 2) return "it needs float16 or bfloat16";
  if (width % kElementsInPack || factors.begin()->columns % kElementsInPack) {
    return "it needs feature counts that are multiples of 8";
  }
  if (!std::ranges::all_of(factors, suits_tma)) {
    return "it needs matrices with dense, 16-byte aligned rows, and sizes from 1 to 2^31 - 1024";
  }
  return nullptr;
}

// All multiprocessors take a tile at once, in waves.
int64_t count_waves(Tile tile, int64_t rows, int64_t width, int multiprocessors) {
  const int64_t tiles = ceil_div(rows, tile.rows) * ceil_div(width, tile.columns);
  return ceil_div(tiles * tile.blocks, multiprocessors);
}

// Whether every row starts on a multiple of `bytes`.
bool rows_align_to(Factors factors, int bytes) {
  return std::ranges::all_of(factors, [&](const Matrix& m) {
    return (reinterpret_cast<uintptr_t>(m.buffer.data) | m.row_stride * m.buffer.element_size) %
               bytes ==
           0;
  });
}

// The share of all waves that is real output, and not the idle part of edge tiles or the last wave.
double fill_of(Tile tile, int64_t rows, int64_t width, int multiprocessors) {
  const double capacity = double(count_waves(tile, rows, width, multiprocessors)) *
                          multiprocessors * tile.rows * tile.columns / tile.blocks;
  return double(rows) * width / capacity;
}

// TMA loses time on rows that straddle cache lines or sectors.
double load_rate_of(Factors factors) {
  return rows_align_to(factors, kLineBytes)     ? 1
         : rows_align_to(factors, kSectorBytes) ? 0.93
                                                : 0.72;
}

// Whether the pass that fusing a gate saves outweighs both losses.
bool pays(Tile tile, Factors factors, int64_t width, int multiprocessors) {
  const int64_t rows = factors.begin()->rows, depth = factors.begin()->columns;
  const double saving = 1 + std::min(kGateDepth / depth, 1.0);
  return fill_of(tile, rows, width, multiprocessors) * saving * load_rate_of(factors) >= 1;
}

}  // namespace

bool suits_tma(const Matrix& m) {
  return m && m.rows > 0 && m.columns > 0 && std::max(m.rows, m.columns) <= kLargestSize &&
         m.row_stride >= m.columns && m.row_stride < kLargestStride &&
         m.packs_into(kElementsInPack);
}

bool suits_few_rows(const Matrix& x, std::initializer_list<Matrix> weights) {
  const auto suits = [](const Matrix& m) {
    return m && m.rows > 0 && m.columns > 0 && std::max(m.rows, m.columns) <= kLargestSize / 2 &&
           m.packs_into(kElementsInPack);
  };
  const int64_t depth = x.columns, width = weights.begin()->rows;
  // Each block reads all of x, which pays while that is no more than its weights.
  const bool is_faster = x.rows <= kFewRowsTile.columns * std::ssize(weights) &&
                         (depth >= kFewRowsDepth || width <= kFewRowsWave) &&
                         depth <= kFewRowsAspect * width;
  return is_faster && x.buffer.element_size == 2 && suits(x) && std::ranges::all_of(weights, suits);
}

LinearPlan plan_projection(const Matrix& x, const GateAndValue& weights, const GateAndValue& biases,
                           bool interleaved, int multiprocessors) {
  const int64_t rows = x.rows, depth = x.columns, width = weights.gate.rows;
  const Factors factors{x, weights.gate, weights.value};
  if (auto obstacle = find_obstacle(factors, width, multiprocessors)) {
    return {obstacle};
  }
  if (interleaved) return {"it needs gate and value in separate halves"};
  if (!biases.gate.packs_into(2) || !biases.value.packs_into(2)) {
    return {"it needs dense, 4-byte aligned biases"};
  }

  const bool one_wave = count_waves(kSmallTile, rows, width, multiprocessors) == 1;
  const bool is_small = rows_align_to(factors, kSectorBytes)
                            ? (one_wave || rows <= kSmallTile.rows) && depth <= kSmallTileDepth
                            : one_wave && depth <= kSmallTileDepth / 2;
  if (is_small) return {"", kSmallTile};
  const Tile tile = depth <= kUsualTileDepth ? kUsualTile : kDeepTile;
  return {pays(tile, factors, width, multiprocessors) ? "" : kSlower, tile};
}

LinearPlan plan_product_sum(std::span<const Matrix> inputs, std::span<const Matrix> weights,
                            const Matrix& bias, int multiprocessors) {
  const int64_t width = weights[0].rows;
  int64_t depth = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Matrix stored = weights[0].is_column_major() ? weights[i].transposed() : weights[i];
    if (auto obstacle = find_obstacle({inputs[i], stored}, width, multiprocessors)) {
      return {obstacle};
    }
    depth += inputs[i].columns;
  }
  if (!bias.packs_into(2)) return {"it needs dense, 4-byte aligned biases"};
  const double wide = fill_of(kWideSumTile, inputs[0].rows, width, multiprocessors);
  const double narrow =
      kNarrowTileRate * fill_of(kNarrowSumTile, inputs[0].rows, width, multiprocessors);
  const double saving = 1 + kSeparateTermDepth * (inputs.size() - 1) / depth;
  const double speed =
      std::max(wide, narrow) * saving * load_rate_of({inputs[0], weights[0].as_stored()});
  return {speed >= kLibraryFill && depth <= kLargestSize ? "" : kSlower,
          wide >= narrow ? kWideSumTile : kNarrowSumTile};
}

LinearPlan plan_activated_projection(const Matrix& x, const Matrix& weight, const Matrix& bias,
                                     int multiprocessors) {
  const Factors factors{x, weight.as_stored()};
  if (auto obstacle = find_obstacle(factors, weight.rows, multiprocessors)) return {obstacle};
  if (!bias.packs_into(2)) return {"it needs dense, 4-byte aligned biases"};
  const bool faster =
      x.columns <= kActivatedDepth && pays(kActivatedTile, factors, weight.rows, multiprocessors);
  return {faster ? "" : kSlower, kActivatedTile};
}

LinearPlan plan_gate_gradients(const Matrix& grad, const Matrix& out_weight, int multiprocessors,
                               bool takes_columns) {
  const int64_t rows = grad.rows, depth = grad.columns, width = out_weight.columns;
  const Factors factors{grad, takes_columns ? out_weight.as_stored() : out_weight};
  if (auto obstacle = find_obstacle(factors, width, multiprocessors)) return {obstacle};
  const bool faster =
      depth <= kBackwardDepth && pays(kBackwardTile, factors, width, multiprocessors) &&
      count_waves(kBackwardTile, rows, width, multiprocessors) >= kFewestBackwardWaves;
  return {faster ? "" : kSlower, kBackwardTile};
}

}  // namespace fused_ops
