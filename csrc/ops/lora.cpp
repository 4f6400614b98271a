// The forward of linear layers with low-rank adapters. docs/lora.md has the steps.
#include <algorithm>

#include "api/gated.h"
#include "api/linear.h"
#include "ops/common/adapters.h"
#include "ops/common/projections.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

const Checks kChecks("lora_linear");

Tensor checked_rows(const Tensor& x) {
  kChecks.floating("x", x);
  kChecks.has_dimensions("x", x);
  return as_rows(x);
}

struct Reduced {
  Tensor low;   // x a' for all adapters, side by side.
  Tensors ups;  // For each layer, scale * b of its adapters, side by side, in the dtype of x.
  OptionalTensor copy;
};

Reduced reduce(const Tensor& rows, const Adapters& adapters, std::span<const OptionalTensor> masks,
               std::span<const int64_t> widths, bool copies) {
  Reduced found{empty_matrix(rows, rows.sizes()[0], adapters.total_rank())};
  std::vector<NarrowOperands> operands;
  std::vector<Conversion> conversions;
  for (size_t layer = 0, i = 0, first = 0; layer < widths.size(); ++layer) {
    const size_t end = i + adapters.counts[layer];
    int64_t layer_rank = 0;
    for (size_t own = i; own < end; ++own) layer_rank += adapters.padded_rank(own);
    const Matrix up =
        matrix_of(found.ups.emplace_back(empty_matrix(rows, widths[layer], layer_rank)));
    for (const size_t layer_first = first; i < end; first += adapters.padded_rank(i++)) {
      const int64_t rank = adapters.padded_rank(i);
      kChecks.shape("b", adapters.b[i], Shape{up.rows, adapters.a[i].sizes()[0]});
      operands.push_back({{.wide = matrix_of(rows),
                           .mask = matrix_of(masks[i]),
                           .factor = matrix_of(adapters.a[i]).transposed(),
                           .low = matrix_of(found.low).slice_columns(first, rank),
                           .low_scale = adapters.boosts[i]},
                          &rows,
                          &adapters.a[i],
                          nullptr,
                          &masks[i]});
      conversions.push_back({matrix_of(adapters.b[i]), up.slice_columns(first - layer_first, rank),
                             adapters.scales[i]});
    }
  }
  multiply_narrow(operands, std::move(conversions), copies ? &found.copy : nullptr);
  if (copies && !found.copy) found.copy = rows.contiguous_copy(rows.sizes());
  return found;
}

std::tuple<Tensor, Tensor> lora_linear_training(Tensor x, Tensor weight, OptionalTensor bias,
                                                Tensor a, Tensor b, double scale) {
  const Tensor rows = checked_rows(x);
  const int64_t width = Layer{"", weight, bias}.check(kChecks, x, rows.sizes()[1]);
  Adapters adapters{.scales = {scale}, .boosts = {1}, .counts = {1}};
  adapters.a.push_back(std::move(a)), adapters.b.push_back(std::move(b));
  adapters.check(kChecks, x, rows.sizes()[1]);

  const OptionalTensor no_mask;
  auto [low, ups, _] = reduce(rows, adapters, {&no_mask, 1}, {&width, 1}, /*copies=*/false);
  const Product base{rows, std::move(weight)};
  Tensor result = shaped_like(x, sum_products({&base, 1}, {low, std::move(ups[0])}, bias));
  return {std::move(result), std::move(low)};
}

Tensor lora_linear(Tensor x, Tensor weight, OptionalTensor bias, Tensor a, Tensor b, double scale) {
  return std::get<0>(lora_linear_training(std::move(x), std::move(weight), std::move(bias),
                                          std::move(a), std::move(b), scale));
}

// Returns `low`, a copy of x if it `copies`, and `ups`. `widths` are the layers' output features.
std::tuple<Tensor, Tensor, Tensors> lora_reduce(Tensor x, Tensors a, Tensors b,
                                                OptionalTensors masks, std::vector<double> scales,
                                                std::vector<double> boosts,
                                                std::vector<int64_t> counts,
                                                std::vector<int64_t> widths, bool copies) {
  const Tensor rows = checked_rows(x);
  const Adapters adapters{std::move(a), std::move(b), std::move(scales), std::move(boosts),
                          std::move(counts)};
  adapters.check(kChecks, x, rows.sizes()[1]);
  check_masks(kChecks, masks, adapters.a.size(), rows.sizes()[0], rows.sizes()[1], x);
  if (widths.size() != adapters.counts.size()) kChecks.fail("each layer must have a width");
  auto [low, ups, copy] = reduce(rows, adapters, masks, widths, copies);
  return {std::move(low), copy ? shaped_like(x, *copy) : empty_matrix(x, 0, 0), std::move(ups)};
}

// Layers whose adapters have been reduced. One without a weight has run already, and its result
// stands in place of its bias.
class ReducedLayers {
 public:
  ReducedLayers(const Tensor& x, const OptionalTensors& weights, const OptionalTensors& biases,
                const Tensor& low, const Tensors& ups)
      : rows(checked_rows(x)), weights_(weights), biases_(biases), low_(low), ups_(ups) {
    if (weights.size() != ups.size() || biases.size() != ups.size()) {
      kChecks.fail("each layer must have a weight, a bias and an up");
    }
    for (size_t i = 0; i < ups.size(); ++i) {
      if (ups[i].rank() != 2 || ups[i].sizes()[1] % kRankStep) kChecks.fail("an up is not padded");
      const int64_t width = ups[i].sizes()[0];
      kChecks.like_x("an up", ups[i], x);
      firsts_.push_back(firsts_.back() + ups[i].sizes()[1]);
      if (weights[i]) {
        Layer{"", *weights[i], biases[i]}.check(kChecks, x, rows.sizes()[1]);
        kChecks.shape("weight", *weights[i], Shape{width, rows.sizes()[1]});
      } else if (biases[i]) {
        check_matrix(kChecks, "a layer's result", *biases[i], rows.sizes()[0], width, x);
      }
    }
    check_matrix(kChecks, "low", low, rows.sizes()[0], firsts_.back(), x);
  }

  Tensor project(size_t i) const {
    std::vector<Product> bases;
    if (weights_[i]) bases.push_back({rows, weights_[i]->detached()});
    const Tensor low = columns_of(low_, firsts_[i], ups_[i].sizes()[1]);
    return sum_products(bases, {low, ups_[i].detached()}, biases_[i]);
  }

  const Tensor rows;

 private:
  const OptionalTensors &weights_, &biases_;
  const Tensor& low_;
  const Tensors& ups_;
  Shape firsts_{0};
};

Tensors lora_project(Tensor x, OptionalTensors weights, OptionalTensors biases, Tensor low,
                     Tensors ups) {
  const ReducedLayers layers(x, weights, biases, low, ups);
  Tensors results;
  for (size_t i = 0; i < ups.size(); ++i) results.push_back(shaped_like(x, layers.project(i)));
  return results;
}

// Runs the gate's layer and the value's. Returns their product, and both results as matrices if it
// `keeps` them.
Tensors lora_gate(Tensor x, OptionalTensors weights, OptionalTensors biases, Tensor low,
                  Tensors ups, Text activation, bool keeps) {
  const ReducedLayers layers(x, weights, biases, low, ups);
  if (ups.size() != 2 || !weights[0] || !weights[1] || ups[0].sizes()[0] != ups[1].sizes()[0]) {
    kChecks.fail("a gate needs two weights of one shape");
  }
  const int64_t width = ups[0].sizes()[0];
  Tensors results;
  GatedProjection p{activation_index(kChecks, activation),
                    matrix_of(layers.rows),
                    {matrix_of(weights[0]), matrix_of(weights[1])},
                    {matrix_of(biases[0]), matrix_of(biases[1])},
                    matrix_of(results.emplace_back(empty_rows(x, width))),
                    {},
                    matrix_of(low),
                    {matrix_of(ups[0]), matrix_of(ups[1])}};
  const LinearPlan plan = plan_projection(p.x, p.weights, p.biases, /*interleaved=*/false,
                                          hopper_multiprocessors(x.device()));
  const auto suits = [](const Matrix& m) { return m.columns == 0 || suits_tma(m); };
  const bool is_fused = plan.is_fused() && suits(p.low) && suits(p.ups.gate) && suits(p.ups.value);
  if (keeps || !is_fused) {
    for (const size_t i : {0, 1}) {
      results.push_back(is_fused ? empty_rows(layers.rows, width) : layers.project(i));
    }
    p.projections = {matrix_of(results[1]), matrix_of(results[2])};
  }
  if (results[0].numel() > 0) {
    on_device(x.device(), [&](auto backend) {
      if constexpr (std::is_same_v<decltype(backend), Gpu>) {
        if (is_fused) return fused_projection(backend, plan.tile, p);
      }
      const auto [gate, value] = p.projections;
      gated_forward(backend, loop_over({gate, value, p.product}), {p.activation});
    });
  }
  if (!keeps) results.erase(results.begin() + 1, results.end());
  return results;
}

// Why the adapter's term would not join the base product. `weight` is transposed for the backward.
std::string lora_obstacle(Tensor x, Tensor weight, OptionalTensor bias, int64_t rank) {
  const Tensor rows = checked_rows(x);
  const int64_t width = Layer{"", weight, bias}.check(kChecks, x, rows.sizes()[1]);
  const Tensor low = empty_rows(rows, padded_rank(rank));
  Tensor up = matrix_of(weight).is_column_major()
                  ? transposed(empty_matrix(x, padded_rank(rank), width))
                  : empty_matrix(x, width, padded_rank(rank));
  const Product base{rows, std::move(weight)};
  return product_sum_obstacle({&base, 1}, {low, std::move(up)}, bias);
}

constexpr Binding kBindings[] = {
    {"lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor a, Tensor b, float scale) -> "
     "Tensor",
     boxed<lora_linear>},
    {"_lora_linear_training(Tensor x, Tensor weight, Tensor? bias, Tensor a, Tensor b, float "
     "scale) "
     "-> (Tensor, Tensor)",
     boxed<lora_linear_training>},
    {"_lora_reduce(Tensor x, Tensor[] a, Tensor[] b, Tensor?[] masks, float[] scales, float[] "
     "boosts, int[] counts, int[] widths, bool copies) -> (Tensor, Tensor, Tensor[])",
     boxed<lora_reduce>},
    {"_lora_project(Tensor x, Tensor?[] weights, Tensor?[] biases, Tensor low, Tensor[] ups) -> "
     "Tensor[]",
     boxed<lora_project>},
    {"_lora_gate(Tensor x, Tensor?[] weights, Tensor?[] biases, Tensor low, Tensor[] ups, str "
     "activation, bool keeps) -> Tensor[]",
     boxed<lora_gate>},
    {"_lora_obstacle(Tensor x, Tensor weight, Tensor? bias, int rank) -> str",
     boxed<lora_obstacle>},
};

}  // namespace

extern constinit const Family kLora = kBindings;

}  // namespace fused_ops::ops
