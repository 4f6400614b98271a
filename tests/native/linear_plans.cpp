// Checks the linear operators' rule, the order of tiles, the loss's chunks and the experts' path.
#include <cstring>
#include <random>

#include "core/experts_plan.h"
#include "core/loss_plan.h"
#include "core/tile_order.h"
#include "expect.h"

using namespace fused_ops;

namespace {

constexpr int kH100 = 132;

// Nothing is read, so addresses need no memory behind them.
Matrix dense(int64_t rows, int64_t columns, int element_size = 2) {
  return {{reinterpret_cast<char*>(1 << 20), DType::kOther, element_size}, rows, columns, columns};
}

LinearPlan forward(Matrix x, Matrix weight, Matrix bias = {}, bool interleaved = false,
                   int multiprocessors = kH100) {
  return plan_projection(x, {dense(weight.rows, weight.columns), weight}, {{}, bias}, interleaved,
                         multiprocessors);
}

LinearPlan forward(int64_t rows, int64_t depth, int64_t width) {
  return forward(dense(rows, depth), dense(width, depth));
}

LinearPlan backward(int64_t rows, int64_t depth, int64_t width) {
  return plan_gate_gradients(dense(rows, depth), dense(depth, width), kH100);
}

bool runs(LinearPlan plan, Tile tile) { return plan.is_fused() && plan.tile == tile; }

bool says(LinearPlan plan, const char* words) { return std::strstr(plan.obstacle, words); }

void check_shapes() {
  EXPECT(runs(forward(32768, 320, 1280), kUsualTile));
  EXPECT(runs(forward(4096, 2048, 16384), kUsualTile));
  EXPECT(runs(forward(8192, 4096, 14336), kDeepTile));
  EXPECT(runs(forward(1, 320, 14336), kSmallTile));
  EXPECT(runs(forward(512, 768, 1024), kSmallTile));
  EXPECT(says(forward(16, 4096, 14336), "as fast"));   // Mostly padding.
  EXPECT(says(forward(1024, 4096, 1280), "as fast"));  // A wave that is far from full.
  EXPECT(says(forward(65536, 64, 8), "as fast"));
  EXPECT(runs(forward(3728, 2048, 9552), kUsualTile));
  EXPECT(says(forward(3728, 2024, 9552), "as fast"));  // Rows straddle sectors.
  EXPECT(says(forward(22, 136, 14816), "as fast"));

  EXPECT(runs(backward(32768, 320, 1280), kBackwardTile));
  EXPECT(runs(backward(4096, 2048, 16384), kBackwardTile));
  EXPECT(says(backward(512, 1024, 4096), "as fast"));
  EXPECT(says(backward(16384, 8192, 16384), "as fast"));
}

// tests/support/linear_helpers.py counts on these to reach each kernel.
void check_tested_shapes() {
  EXPECT(runs(forward(59, 80, 18008), kSmallTile) && !backward(59, 80, 18008).is_fused());
  EXPECT(runs(forward(4091, 328, 2040), kUsualTile) && backward(4091, 328, 2040).is_fused());
  EXPECT(runs(forward(4091, 2064, 2032), kDeepTile) && backward(4091, 2064, 2032).is_fused());
}

LinearPlan adapted(int64_t rows, int64_t depth, int64_t width, bool by_columns = false) {
  const auto weight = [&](int64_t terms) {
    return by_columns ? dense(terms, width).transposed() : dense(width, terms);
  };
  const Matrix inputs[] = {dense(rows, depth), dense(rows, 16)},
               weights[] = {weight(depth), weight(16)};
  return plan_product_sum(inputs, weights, {}, kH100);
}

void check_product_sums() {
  for (const bool by_columns : {false, true}) {
    EXPECT(runs(adapted(8192, 2048, 8192, by_columns), kWideSumTile));
    EXPECT(runs(adapted(1024, 2048, 2048, by_columns), kNarrowSumTile));
    EXPECT(says(adapted(16, 4096, 4096, by_columns), "as fast"));
    EXPECT(says(adapted(8192, 2044, 8192, by_columns), "multiples of 8"));
    EXPECT(runs(adapted(8187, 2000, 2032, by_columns), kWideSumTile));  // The tests count on these.
    EXPECT(runs(adapted(1021, 2000, 2032, by_columns), kNarrowSumTile));
  }
  const Matrix inputs[] = {dense(8192, 2048), dense(8192, 16)};
  const Matrix mixed[] = {dense(2048, 2048).transposed(), dense(2048, 16)};
  EXPECT(says(plan_product_sum(inputs, mixed, {}, kH100), "aligned rows"));
}

void check_obstacles() {
  const Matrix x = dense(8192, 640), weight = dense(2560, 640), bias = dense(1, 5122);
  EXPECT(forward(x, weight, bias.slice_columns(2, 2560)).is_fused());
  EXPECT(forward(dense(8192, 1280).slice_columns(16, 640), weight).is_fused());
  EXPECT(says(forward(x, weight, {}, false, 0), "Hopper"));
  EXPECT(says(forward(dense(8192, 640, 4), weight), "bfloat16"));
  EXPECT(says(forward(x, weight, {}, true), "halves"));
  EXPECT(says(forward(8192, 644, 2560), "multiples of 8"));
  EXPECT(says(forward(8192, 640, 2564), "multiples of 8"));
  EXPECT(says(backward(8192, 644, 2560), "multiples of 8"));
  EXPECT(says(forward(x, weight, bias.slice_columns(1, 2560)), "biases"));
  EXPECT(says(forward(x, weight, bias.slice_columns(0, 2560, 2)), "biases"));
  for (const Matrix& other :
       {dense(8192, 648).slice_columns(4, 640), dense(8192, 644).slice_columns(0, 640),
        dense(640, 8192).transposed(), x.slice_rows(0, 8192, 0), dense(0, 640),
        dense(int64_t{1} << 31, 640)}) {
    EXPECT(says(forward(other, weight), "aligned rows"));
    EXPECT(says(forward(x, other), "aligned rows"));
    EXPECT(says(plan_gate_gradients(other, dense(640, 2560), kH100), "aligned rows"));
  }
}

void check_few_rows() {
  const Matrix x = dense(8, 640), weight = dense(2561, 640), even = weight.slice_rows(0, 1280, 2);
  EXPECT(suits_few_rows(x, {weight}) && !suits_few_rows(dense(9, 640), {weight}));
  EXPECT(suits_few_rows(dense(16, 640), {even, even}));
  EXPECT(!suits_few_rows(dense(17, 640), {even, even}));
  EXPECT(!suits_few_rows(dense(8, 640, 4), {dense(2560, 640, 4)}));
  EXPECT(!suits_few_rows(dense(1, 64), {dense(14336, 64)}));
  EXPECT(!suits_few_rows(dense(1, 14336), {dense(64, 14336)}));
  EXPECT(suits_few_rows(dense(7, 1096), {dense(2824, 1096)}));  // The tests count on these two.
  EXPECT(suits_few_rows(dense(7, 2824), {dense(1096, 2824)}));
  for (const Matrix& other : {dense(8, 644), dense(8, 648).slice_columns(4, 640), dense(8, 0),
                              dense(640, 8).transposed(), dense(0, 640)}) {
    EXPECT(!suits_few_rows(other, {weight}) && !suits_few_rows(x, {weight, other}));
  }
}

void check_every_tile_comes_once(std::mt19937& generator) {
  const TileOrder order(generator() % 2 ? kSmallTile : kDeepTile, 1 + generator() % 5000,
                        1 + generator() % 3000, generator() % (64 << 20));
  std::vector<bool> seen(order.count);
  for (uint32_t tile = 0; tile < order.count; ++tile) {
    const auto [row, column] = order.locate(tile);
    EXPECT(row < order.rows && column < order.columns && !seen[row * order.columns + column]);
    seen[row * order.columns + column] = true;
  }
}

void check_chunks_fit(std::mt19937& generator) {
  const auto size = [&](int bits) { return 1 + int64_t(generator() % (2 << generator() % bits)); };
  Matrix x = dense(size(22), 8 * size(10), 2 << generator() % 3), weight = x;
  weight.rows = size(23);
  if (x.buffer.element_size == 2) x.buffer.dtype = DType::kBFloat16;
  const bool is_cpu = generator() % 2;
  const LossPlan plan = plan_loss(x, weight, {}, is_cpu, /*may_fuse=*/!is_cpu && generator() % 2);
  const int64_t row_bytes = plan.row_stride * x.buffer.element_size;
  EXPECT(plan.rows > 0 && plan.rows * row_bytes <= kMostLogitBytes);
  EXPECT(plan.row_stride >= weight.rows && (!plan.is_fused || row_bytes % 16 == 0));
}

void check_experts() {
  using enum ExpertsPath;
  constexpr ExpertsKernels kOnHopper{true, true, true}, kOnBlackwell{true, false, true};
  constexpr ExpertsKernels kOnAmpere{true, false, false}, kOnCpu{};
  const auto problem = [](int64_t pairs, int64_t features = 2048, DType dtype = DType::kBFloat16) {
    const int size = is_half(dtype) ? 2 : 4;
    ExpertsProblem p{pairs,
                     {dense(1536, features, size), 128, 1536 * features},
                     {dense(features, 768, size), 128, 768 * features}};
    p.weight.first.buffer.dtype = dtype;
    return p;
  };
  for (ExpertsKernels kernels : {kOnHopper, kOnBlackwell, kOnAmpere}) {
    EXPECT(plan_experts(problem(64), kernels).path == kFewRows);
    EXPECT(plan_experts(problem(64, 2044), kernels).path == kEach);
    EXPECT(plan_experts(problem(64, 2048, DType::kFloat32), kernels).path == kEach);
  }
  EXPECT(plan_experts(problem(64), kOnCpu).path == kEach);
  EXPECT(plan_experts(problem(65536), kOnHopper).path == kHopper);
  EXPECT(plan_experts(problem(65536), kOnBlackwell).path == kGroupedMm);
  EXPECT(plan_experts(problem(65536, 2048, DType::kFloat16), kOnBlackwell).path == kEach);
  EXPECT(plan_experts(problem(65536), kOnAmpere).path == kEach);

  ExpertsProblem transposed = problem(64);
  transposed.weight.first = dense(2048, 1536).transposed();
  EXPECT(plan_experts(transposed, kOnHopper).path == kHopper);
  EXPECT(plan_experts(transposed, kOnAmpere).path == kEach);
}

}  // namespace

int main() {
  check_shapes();
  check_experts();
  check_tested_shapes();
  check_product_sums();
  check_obstacles();
  check_few_rows();
  std::mt19937 generator;
  for (int i = 0; i < 2000; ++i) check_every_tile_comes_once(generator);
  for (int i = 0; i < 2000; ++i) check_chunks_fit(generator);
  std::puts("ok");
}
