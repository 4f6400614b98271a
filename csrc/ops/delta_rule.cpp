#include "api/delta_rule.h"

#include <utility>

#include "api/partials.h"
#include "ops/common/matrices.h"
#include "ops/common/sequences.h"
#include "ops/norms.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// Up to so many tokens, preparing a chunk takes longer than the scan over single tokens.
constexpr int64_t kFewTokens = 8;
constexpr int kPack = 8;

char* data_of(const OptionalTensor& tensor) {
  return tensor ? tensor->view().buffer.data : nullptr;
}

// The kernels for chunks load whole packs. This copies a tensor that does not consist of them.
void align(Tensor& tensor) {
  if (!tokens_of(tensor).aligns_to(kPack)) tensor = tensor.contiguous_copy(tensor.sizes());
}

struct DeltaCall {
  Tensor q, k, v, g, beta;
  OptionalTensor state, cu_seqlens;
  DeltaRule rule{};

  DType arithmetic() const { return arithmetic_type(v.dtype()); }

  Shape state_sizes() const {
    return {rule.sequences.count, rule.value_heads, rule.key_size, rule.value_size};
  }

  Tensor empty(ShapeRef sizes, DType dtype) const {
    return Tensor::empty(sizes, ScalarType::of(dtype), v.device());
  }

  void make_dense(OptionalTensor& any_state) const {
    if (any_state) any_state = std::move(*any_state).to(arithmetic());
    if (any_state && !any_state->is_contiguous())
      any_state = any_state->contiguous_copy(state_sizes());
  }

  void check_heads(const Checks& checks, const char* name, const Tensor& tensor, int most) const {
    checks.floating(name, tensor);
    checks.same_device(name, tensor, "q", q.device());
    if (tensor.dtype() != q.dtype()) {
      checks.fail(name, " must be ", q.scalar_type().name(), " like q, but got ",
                  tensor.scalar_type().name());
    }
    const ShapeRef sizes = tensor.sizes();
    if (tensor.rank() != 4 || sizes[2] < 1 || sizes[3] < 1 || sizes[3] > most) {
      checks.fail(name, " must have shape [batch, time, heads, features], with a head and 1 to ",
                  most, " features, but got ", describe(sizes));
    }
  }

  // Checks the tensors, and converts those that the kernels cannot read.
  void prepare(const Checks& checks, std::optional<double> scale, bool normalizes) {
    check_heads(checks, "q", q, kLargestKey), check_heads(checks, "k", k, kLargestKey);
    check_heads(checks, "v", v, kLargestValue);
    const int64_t heads = q.sizes()[2], value_heads = v.sizes()[2], key_size = q.sizes()[3];
    checks.shape("k", k, q.sizes());
    checks.shape("v", v, Shape{q.sizes()[0], q.sizes()[1], value_heads, v.sizes()[3]});
    if (value_heads % heads) {
      checks.fail("the heads of v must be a multiple of the ", heads, " of q, but got ",
                  value_heads);
    }
    for (auto [name, gate] : {std::pair{"g", &g}, {"beta", &beta}}) {
      checks.floating(name, *gate);
      checks.same_device(name, *gate, "q", q.device());
      checks.shape(name, *gate, v.sizes().first(3));
      *gate = std::move(*gate).to(readable_type(gate->dtype(), arithmetic()));
    }
    if (scale && !std::isfinite(*scale)) checks.fail("scale must be finite, but got ", *scale);
    rule = {sequences_of(checks, "q", q, cu_seqlens),
            int(heads),
            int(value_heads),
            int(key_size),
            int(v.sizes()[3]),
            scale.value_or(1 / std::sqrt(double(key_size))),
            1,
            normalizes};
    if (state) {
      checks.floating("initial_state", *state);
      checks.same_device("initial_state", *state, "q", q.device());
      checks.shape("initial_state", *state, state_sizes());
    }
    make_dense(state);
    if (suits_chunks()) align(q), align(k), align(v);
    rule.q = tokens_of(q), rule.k = tokens_of(k), rule.v = tokens_of(v);
    rule.g = tokens_of(g), rule.beta = tokens_of(beta), rule.initial_state = data_of(state);
  }

  bool suits_chunks() const {
    return is_half(v.dtype()) && rule.sequences.times > kFewTokens &&
           rule.key_size <= kLargestChunkedKey && (rule.key_size | rule.value_size) % kPack == 0 &&
           info_of(v.device()).runs_ampere_code;
  }
};

std::tuple<Tensor, Tensor> gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta,
                                            std::optional<double> scale, OptionalTensor state,
                                            bool normalizes, OptionalTensor cu_seqlens) {
  DeltaCall call{std::move(q),    std::move(k),     std::move(v),         std::move(g),
                 std::move(beta), std::move(state), std::move(cu_seqlens)};
  call.prepare(Checks("gated_delta_rule"), scale, normalizes);
  Tensor result = call.empty(call.v.sizes(), call.v.dtype());
  Tensor final_state = call.empty(call.state_sizes(), call.arithmetic());
  const DeltaResults results{tokens_of(result), final_state.view().buffer.data};
  if (call.rule.sequences.count == 0) return {std::move(result), std::move(final_state)};
  if (call.suits_chunks()) {
    on_gpu(result.device(), [&](auto gpu) { scan_chunks(gpu, call.rule, results); });
  } else {
    on_device(result.device(), [&](auto backend) { scan_tokens(backend, call.rule, results); });
  }
  mark_invalid_bounds(call.rule.sequences, result);
  return {std::move(result), std::move(final_state)};
}

// The backward of one call. Its gradients of q and k start with a head for each value head.
class DeltaBackward {
 public:
  DeltaBackward(DeltaCall& call, Tensor grad, OptionalTensor final_grad,
                const OptionalTensor& state_grad)
      : call_(call),
        grad_(std::move(grad)),
        final_grad_(std::move(final_grad)),
        state_grad_(data_of(state_grad)) {
    call.make_dense(final_grad_);
  }

  // The gradients of q, k, v, g and beta.
  Tensors in_chunks() {
    align(grad_);
    const DType dtype = call_.v.dtype();
    const DType of_keys = call_.rule.heads == call_.rule.value_heads ? dtype : call_.arithmetic();
    Tensors grads = empty(of_keys, dtype, call_.g.sizes(), call_.g.dtype(), call_.beta.dtype());
    on_gpu(grad_.device(),
           [&](auto gpu) { scan_chunks_backward(gpu, call_.rule, views_of(grads)); });
    for (int i : {0, 1}) grads[i] = over_value_heads(std::move(grads[i]), dtype);
    return grads;
  }

  // The scans need normalized rows. An RMS norm gives those, but for a constant factor.
  Tensors by_tokens() {
    const DType wide = call_.arithmetic();
    DeltaRule rule = call_.rule;
    const double eps = kNormalizingEps / rule.key_size;
    Tensors normalized;
    for (const Tensor* rows : {&call_.q, &call_.k}) {
      if (!rule.normalizes) break;
      const NormParameters none(Checks("gated_delta_rule"), rows->sizes(), rows->device(), wide,
                                /*is_centred=*/false, {}, {}, eps, /*offset=*/0);
      normalized.push_back(normalize(none, rows->detached(), wide));
    }
    if (std::exchange(rule.normalizes, false)) {
      rule.q = tokens_of(normalized[0]), rule.k = tokens_of(normalized[1]);
      rule.key_scale = 1 / std::sqrt(double(rule.key_size)), rule.query_scale *= rule.key_scale;
    }
    Tensors grads = empty(wide, wide, call_.v.sizes(), wide, wide);
    Shape of_slots = call_.state_sizes();
    of_slots[0] = rule.sequences.slots(kDeltaChunk);
    const Tensor updates = call_.empty(call_.v.sizes(), wide),
                 checkpoints = call_.empty(of_slots, wide);
    on_device(grad_.device(), [&](auto backend) {
      scan_tokens_backward(backend, rule, views_of(grads),
                           {tokens_of(updates), checkpoints.view().buffer.data});
    });
    for (int i : {0, 1}) {
      grads[i] = over_value_heads(std::move(grads[i]), wide);
      if (normalized.empty()) continue;
      const Tensor& rows = i == 0 ? call_.q : call_.k;
      grads[i] =
          std::get<0>(norm_gradients(std::move(grads[i]), {}, rows.detached(), {}, {}, eps,
                                     /*offset=*/0, /*is_centred=*/false, true, false, false));
    }
    for (int i : {3, 4}) {
      grads[i] = summed(grads[i], {call_.g.numel(), rule.value_size, 1}, call_.g.sizes(), wide);
    }
    return grads;
  }

 private:
  Tensors empty(DType of_keys, DType of_values, ShapeRef gates, DType of_g, DType of_beta) const {
    Shape keys(call_.q.sizes().begin(), call_.q.sizes().end());
    keys[2] = call_.rule.value_heads;
    Tensors grads;
    for (int i = 0; i < 2; ++i) grads.push_back(call_.empty(keys, of_keys));
    grads.push_back(call_.empty(call_.v.sizes(), of_values));
    for (DType dtype : {of_g, of_beta}) grads.push_back(call_.empty(gates, dtype));
    return grads;
  }

  DeltaGradients views_of(const Tensors& grads) const {
    return {tokens_of(grad_),    tokens_of(grads[0]), tokens_of(grads[1]),  tokens_of(grads[2]),
            tokens_of(grads[3]), tokens_of(grads[4]), data_of(final_grad_), state_grad_};
  }

  // Sums a dense tensor, seen with the three `sizes`, along the second.
  Tensor summed(const Tensor& terms, const Shape& sizes, ShapeRef result_sizes, DType dtype) const {
    Tensor sums = call_.empty(result_sizes, dtype);
    const Shape strides = dense_strides(sizes, {}), kept{sizes[0], 1, sizes[2]};
    const Shape kept_strides = dense_strides(kept, {});
    const Loop loop = make_loop(
        sizes,
        {View{terms.view().buffer, sizes, strides}, View{sums.view().buffer, kept, kept_strides}},
        /*leader=*/0);
    on_device(sums.device(), [&](auto backend) { add_partials(backend, loop, 1); });
    return sums;
  }

  Tensor over_value_heads(Tensor grad, DType dtype) const {
    const DeltaRule& rule = call_.rule;
    if (rule.heads == rule.value_heads) return grad;
    const Shape sizes{call_.q.numel() / rule.key_size, rule.value_heads / rule.heads,
                      rule.key_size};
    return summed(grad, sizes, call_.q.sizes(), dtype);
  }

  DeltaCall& call_;
  Tensor grad_;
  OptionalTensor final_grad_;
  char* state_grad_;
};

// Returns the gradients of q, k, v, g, beta and the initial state, all contiguous. The last is
// empty if it is not needed.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> gated_delta_rule_backward(
    Tensor grad, OptionalTensor final_grad, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta,
    std::optional<double> scale, OptionalTensor state, bool normalizes, OptionalTensor cu_seqlens,
    bool needs_state) {
  const Checks checks("_gated_delta_rule_backward");
  const DType dtypes[] = {q.dtype(), k.dtype(), v.dtype(), g.dtype(), beta.dtype()};
  const DType state_type = state ? state->dtype() : v.dtype();
  DeltaCall call{std::move(q),    std::move(k),     std::move(v),         std::move(g),
                 std::move(beta), std::move(state), std::move(cu_seqlens)};
  call.prepare(checks, scale, normalizes);
  checks.gradient(grad, call.v.sizes(), call.v.device());
  if (final_grad) checks.gradient(*final_grad, call.state_sizes(), call.v.device());
  OptionalTensor state_grad;
  if (needs_state && call.state) state_grad = call.empty(call.state_sizes(), call.arithmetic());

  Tensors grads;
  if (call.v.numel() == 0) {
    for (const Tensor* like : {&call.q, &call.k, &call.v, &call.g, &call.beta}) {
      grads.push_back(call.empty(like->sizes(), like->dtype()));
    }
    if (state_grad) final_grad ? state_grad->assign(*final_grad) : state_grad->fill(0);
  } else {
    DeltaBackward backward(call, std::move(grad).to(dtypes[2]), std::move(final_grad), state_grad);
    grads = call.suits_chunks() ? backward.in_chunks() : backward.by_tokens();
  }
  const auto finish = [&](int i) {
    Tensor own = std::move(grads[i]).to(dtypes[i]);
    return own.is_contiguous() ? std::move(own) : own.contiguous_copy(own.sizes());
  };
  return {finish(0),
          finish(1),
          finish(2),
          finish(3),
          finish(4),
          state_grad ? std::move(*state_grad).to(state_type) : call.empty(Shape{0}, state_type)};
}

constexpr Binding kBindings[] = {
    {"gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale=None, "
     "Tensor? initial_state=None, bool normalize=False, Tensor? cu_seqlens=None) -> (Tensor, "
     "Tensor)",
     boxed<gated_delta_rule>},
    {"_gated_delta_rule_backward(Tensor grad, Tensor? final_grad, Tensor q, Tensor k, Tensor v, "
     "Tensor g, Tensor beta, float? scale, Tensor? initial_state, bool normalize, "
     "Tensor? cu_seqlens, bool needs_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     boxed<gated_delta_rule_backward>},
};

}  // namespace

extern constinit const Family kDeltaRule = kBindings;

}  // namespace fused_ops::ops
