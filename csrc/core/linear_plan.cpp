#include "core/linear_plan.h"

#include <algorithm>

namespace fused_ops {
namespace {

constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1024;  // TMA's coordinates have 32 bits.
constexpr int64_t kLargestStride = int64_t{1} << 38;
constexpr int kElementsInPack = 8;

// A separate pass for the gate takes about as long as this many more terms in each sum.
constexpr double kGateDepth = 256;
constexpr int64_t kSmallTileDepth = 768, kUsualTileDepth = 2048, kBackwardDepth = 4096;
constexpr int kFewestBackwardWaves = 4;  // Its long epilogue needs other tiles to hide behind.

constexpr const char* kSlower = "cuBLAS is as fast at this shape";

// What rules the kernel out, whatever its speed. `width` is the output's.
const char* find_obstacle(std::initializer_list<Matrix> factors, int64_t width,
                          int multiprocessors) {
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

// Whether the pass that fusion saves outweighs the idle part of edge tiles and of the last wave.
bool pays(Tile tile, int64_t rows, int64_t depth, int64_t width, int multiprocessors) {
  const double capacity = double(count_waves(tile, rows, width, multiprocessors)) *
                          multiprocessors * tile.rows * tile.columns / tile.blocks;
  return double(rows) * width / capacity * (1 + std::min(kGateDepth / depth, 1.0)) >= 1;
}

}  // namespace

bool suits_tma(const Matrix& m) {
  return m && m.rows > 0 && m.columns > 0 && std::max(m.rows, m.columns) <= kLargestSize &&
         m.row_stride >= m.columns && m.row_stride < kLargestStride &&
         m.packs_into(kElementsInPack);
}

LinearPlan plan_projection(const Matrix& x, const GateAndValue& weights, const GateAndValue& biases,
                           bool interleaved, int multiprocessors) {
  const int64_t rows = x.rows, depth = x.columns, width = weights.gate.rows;
  if (auto obstacle = find_obstacle({x, weights.gate, weights.value}, width, multiprocessors)) {
    return {obstacle};
  }
  if (interleaved) return {"it needs gate and value in separate halves"};
  if (!biases.gate.packs_into(2) || !biases.value.packs_into(2)) {
    return {"it needs dense, 4-byte aligned biases"};
  }

  const bool is_small =
      rows <= 2 * kSmallTile.rows || count_waves(kSmallTile, rows, width, multiprocessors) == 1;
  if (is_small && depth <= kSmallTileDepth) return {"", kSmallTile};
  const Tile tile = depth <= kUsualTileDepth ? kUsualTile : kDeepTile;
  return {pays(tile, rows, depth, width, multiprocessors) ? "" : kSlower, tile};
}

LinearPlan plan_gate_gradients(const Matrix& grad, const Matrix& out_weight, int multiprocessors) {
  const int64_t rows = grad.rows, depth = grad.columns, width = out_weight.columns;
  if (auto obstacle = find_obstacle({grad, out_weight}, width, multiprocessors)) return {obstacle};
  const bool faster =
      depth <= kBackwardDepth && pays(kBackwardTile, rows, depth, width, multiprocessors) &&
      count_waves(kBackwardTile, rows, width, multiprocessors) >= kFewestBackwardWaves;
  return {faster ? "" : kSlower, kBackwardTile};
}

}  // namespace fused_ops
