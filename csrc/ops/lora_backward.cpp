// The backward of linear layers with low-rank adapters, in three steps: through b, through a, and
// on to the input. All tensors are matrices.
#include <algorithm>
#include <numeric>

#include "ops/common/adapters.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

const Checks kChecks("_lora_backward");

// `grads` belong to the layers' results. Returns the gradient of `low` times each adapter's boost;
// the adapters' `a` below each other, padded and in the gradients' dtype; and the gradient of each
// `b`, if it `trains_b`.
std::tuple<Tensor, Tensor, Tensors> lora_b_backward(Tensors grads, Tensors a, Tensors b,
                                                    std::vector<double> scales,
                                                    std::vector<double> boosts,
                                                    std::vector<int64_t> counts, Tensor low,
                                                    bool trains_b) {
  const Adapters adapters{std::move(a), std::move(b), std::move(scales), std::move(boosts),
                          std::move(counts)};
  kChecks.floating("low", low);
  if (low.rank() != 2 || adapters.a.empty() || adapters.a[0].rank() != 2 ||
      grads.size() != adapters.counts.size()) {
    kChecks.fail("it needs adapters, matrices, and a gradient for each layer");
  }
  const int64_t rows = low.sizes()[0], inputs = adapters.a[0].sizes()[1];
  adapters.check(kChecks, low, inputs);
  kChecks.shape("low", low, Shape{rows, adapters.total_rank()});

  Tensor low_grad = empty_rows(low, low.sizes()[1]),
         down = empty_matrix(low, low.sizes()[1], inputs);
  Tensors b_grads;
  std::vector<NarrowOperands> operands;
  std::vector<Conversion> conversions;
  const OptionalTensor no_mask;
  for (size_t layer = 0, i = 0, first = 0; layer < grads.size(); ++layer) {
    for (const size_t end = i + adapters.counts[layer]; i < end;
         first += adapters.padded_rank(i++)) {
      const Tensor& own = adapters.b[i];
      const int64_t rank = adapters.padded_rank(i);
      check_matrix(kChecks, "grad", grads[layer], rows, own.sizes()[0], low);
      operands.push_back({grads[layer], no_mask, own.detached(), columns_of(low_grad, first, rank),
                          adapters.scales[i] * adapters.boosts[i]});
      conversions.push_back({matrix_of(adapters.a[i]), matrix_of(down).slice_rows(first, rank)});
      if (!trains_b) continue;
      NarrowOperands& both = operands.back();
      both.terms = columns_of(low, first, rank);
      both.outer = b_grads.emplace_back(empty_rows(own, own.sizes()[1])).detached();
      both.outer_scale = adapters.scales[i];
    }
  }
  multiply_narrow(operands, std::move(conversions));
  return {std::move(low_grad), std::move(down), std::move(b_grads)};
}

Tensors lora_a_backward(Tensor x, Tensors a, OptionalTensors masks, Tensor low_grad) {
  kChecks.floating("x", x);
  if (x.rank() != 2) kChecks.fail("x must be a matrix");
  const int64_t rows = x.sizes()[0], inputs = x.sizes()[1];
  check_masks(kChecks, masks, a.size(), rows, inputs, x);
  int64_t total_rank = 0;
  for (const Tensor& own : a) {
    check_factor(kChecks, "a", own, x);
    if (own.rank() != 2 || own.sizes()[1] != inputs) kChecks.fail("a must have x's columns");
    total_rank += padded_rank(own.sizes()[0]);
  }
  check_matrix(kChecks, "low_grad", low_grad, rows, total_rank, x);

  Tensors a_grads;
  std::vector<NarrowOperands> operands;
  for (int64_t i = 0, first = 0; const Tensor& own : a) {
    const int64_t rank = padded_rank(own.sizes()[0]);
    operands.push_back({.wide = x,
                        .mask = masks[i++],
                        .terms = columns_of(low_grad, first, rank),
                        .outer = transposed(a_grads.emplace_back(empty_rows(own, inputs)))});
    first += rank;
  }
  multiply_narrow(operands, {});
  return a_grads;
}

// `grads` and `weights` are of the layers that have a weight. Only the ranks of `a` are read.
Tensor lora_input_backward(Tensors grads, Tensors weights, Tensor low_grad, Tensor down,
                           OptionalTensors masks, Tensors a) {
  kChecks.floating("down", down);
  if (low_grad.rank() != 2 || down.rank() != 2 || grads.size() != weights.size()) {
    kChecks.fail("it needs matrices, and a weight for each gradient");
  }
  std::vector<int64_t> ranks;
  for (const Tensor& own : a) {
    kChecks.has_dimensions("a", own);
    ranks.push_back(padded_rank(own.sizes()[0]));
  }
  const int64_t rows = low_grad.sizes()[0], inputs = down.sizes()[1];
  const int64_t total_rank = std::reduce(ranks.begin(), ranks.end());
  check_matrix(kChecks, "low_grad", low_grad, rows, total_rank, down);
  kChecks.shape("down", down, Shape{total_rank, inputs});
  check_masks(kChecks, masks, ranks.size(), rows, inputs, down);

  std::vector<Product> bases;
  for (size_t i = 0; i < grads.size(); ++i) {
    kChecks.has_dimensions("weight", weights[i]);
    check_matrix(kChecks, "weight", weights[i], weights[i].sizes()[0], inputs, down);
    check_matrix(kChecks, "grad", grads[i], rows, weights[i].sizes()[0], down);
    bases.push_back({grads[i], transposed(weights[i])});
  }
  return sum_products(bases, {low_grad, transposed(down)}, std::nullopt, {masks, ranks});
}

constexpr Binding kBindings[] = {
    {"_lora_b_backward(Tensor[] grads, Tensor[] a, Tensor[] b, float[] scales, float[] boosts, "
     "int[] counts, Tensor low, bool trains_b) -> (Tensor, Tensor, Tensor[])",
     boxed<lora_b_backward>},
    {"_lora_a_backward(Tensor x, Tensor[] a, Tensor?[] masks, Tensor low_grad) -> Tensor[]",
     boxed<lora_a_backward>},
    {"_lora_input_backward(Tensor[] grads, Tensor[] weights, Tensor low_grad, Tensor down, "
     "Tensor?[] masks, Tensor[] a) -> Tensor",
     boxed<lora_input_backward>},
};

}  // namespace

extern constinit const Family kLoraBackward = kBindings;

}  // namespace fused_ops::ops
