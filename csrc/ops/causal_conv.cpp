#include "api/causal_conv.h"

#include "api/partials.h"
#include "ops/common/gate_options.h"
#include "ops/common/sequences.h"
#include "ops/norms.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

Tokens features_of(const Tensor& tensor) { return tokens_of(tensor, /*has_heads=*/false); }
Tokens features_of(const OptionalTensor& tensor) {
  return tensor ? features_of(*tensor) : Tokens{};
}

struct ConvolutionCall {
  Tensor x, weight;
  OptionalTensor bias, state, cu_seqlens;

  DType readable(DType dtype) const { return readable_type(dtype, arithmetic_type(x.dtype())); }

  void make_readable(OptionalTensor& tensor) const {
    if (tensor) tensor = std::move(*tensor).to(readable(tensor->dtype()));
  }

  static Shape state_sizes(const CausalConvolution& convolution) {
    return {convolution.sequences.count, convolution.width - 1, convolution.channels};
  }

  // Checks the tensors, and converts those that the kernels cannot read.
  CausalConvolution prepare(const Checks& checks, OptionalText activation) {
    checks.floating("x", x);
    if (x.rank() != 3) {
      checks.fail("x must have shape [batch, time, channels], but got ", describe(x.sizes()));
    }
    const int64_t channels = x.sizes()[2];
    checks.floating("weight", weight);
    checks.same_device("weight", weight, "x", x.device());
    if (weight.rank() != 2 || weight.sizes()[0] != channels || weight.sizes()[1] < 1 ||
        weight.sizes()[1] > kMostTaps) {
      checks.fail("weight must have shape [", channels, ", width], with a width from 1 to ",
                  kMostTaps, ", but got ", describe(weight.sizes()));
    }
    check_parameter(checks, "bias", bias, channels, x.device());
    const int index = optional_activation_index(checks, activation);
    CausalConvolution convolution{sequences_of(checks, "x", x, cu_seqlens), channels,
                                  int(weight.sizes()[1]), index, features_of(x)};
    if (state) {
      checks.floating("initial_state", *state);
      checks.same_device("initial_state", *state, "x", x.device());
      checks.shape("initial_state", *state, state_sizes(convolution));
    }
    weight = std::move(weight).to(readable(weight.dtype()));
    make_readable(bias), make_readable(state);
    const View& taps = weight.view();
    convolution.weight = {taps.buffer, 0, taps.strides[1], 0, taps.strides[0]};
    if (bias) convolution.bias = {bias->view().buffer, 0, 0, 0, bias->view().strides[0]};
    convolution.state = features_of(state);
    return convolution;
  }
};

std::tuple<Tensor, Tensor> causal_conv1d(Tensor x, Tensor weight, OptionalTensor bias,
                                         OptionalText activation, OptionalTensor state,
                                         OptionalTensor cu_seqlens) {
  ConvolutionCall call{std::move(x), std::move(weight), std::move(bias), std::move(state),
                       std::move(cu_seqlens)};
  const CausalConvolution convolution = call.prepare(Checks("causal_conv1d"), activation);
  Tensor result = Tensor::empty_like(call.x);
  Tensor final_state =
      Tensor::empty(call.state_sizes(convolution), call.x.scalar_type(), call.x.device());
  if (result.numel() + final_state.numel() > 0) {
    on_device(call.x.device(), [&](auto backend) {
      convolve(backend, convolution, features_of(result), features_of(final_state));
    });
  }
  mark_invalid_bounds(convolution.sequences, result);
  return {std::move(result), std::move(final_state)};
}

// Returns the gradients of x, the weight, the bias and the initial state. One that is not needed
// has no elements.
std::tuple<Tensor, Tensor, Tensor, Tensor> causal_conv1d_backward(
    Tensor grad, OptionalTensor final_grad, Tensor x, Tensor weight, OptionalTensor bias,
    OptionalText activation, OptionalTensor state, OptionalTensor cu_seqlens, bool needs_x,
    bool needs_weight, bool needs_bias, bool needs_state) {
  const Checks checks("_causal_conv1d_backward");
  const Device device = x.device();
  const DType dtype = x.dtype(), weight_type = weight.dtype();
  const DType bias_type = bias ? bias->dtype() : dtype, state_type = state ? state->dtype() : dtype;
  ConvolutionCall call{std::move(x), std::move(weight), std::move(bias), std::move(state),
                       std::move(cu_seqlens)};
  const CausalConvolution convolution = call.prepare(checks, activation);
  const int64_t channels = convolution.channels, width = convolution.width;
  checks.gradient(grad, call.x.sizes(), device);
  if (final_grad) checks.gradient(*final_grad, call.state_sizes(convolution), device);
  call.make_readable(final_grad);
  grad = std::move(grad).to(dtype);
  // A gradient from sum() repeats one element. A dense copy lets the kernel use its wide loads.
  if (is_broadcast(grad.view(), grad.sizes())) {
    grad = grad.copy(grad.sizes(), dense_strides(grad.sizes(), {call.x.view()}));
  }

  const auto empty = [&](bool needed, Shape sizes, DType type) {
    return Tensor::empty(needed ? sizes : Shape{0}, ScalarType::of(call.readable(type)), device);
  };
  const auto if_needed = [](const Tensor& t) { return t.numel() > 0 ? features_of(t) : Tokens{}; };
  Tensor x_grad = needs_x ? Tensor::empty_like(call.x) : empty(false, {}, dtype);
  Tensor weight_grad = empty(needs_weight, {channels, width}, weight_type);
  Tensor bias_grad = empty(needs_bias && call.bias, {channels}, bias_type);
  Tensor state_grad = empty(needs_state && call.state, call.state_sizes(convolution), state_type);
  const int64_t slots = convolution.sequences.slots(kConvolutionChunk);
  const Tensor partials =
      empty(needs_weight || needs_bias, {slots, width + 1, channels}, arithmetic_type(dtype));
  if (slots * channels == 0) {
    weight_grad.fill(0), bias_grad.fill(0);
  } else {
    on_device(device, [&](auto backend) {
      differentiate(backend, convolution,
                    {features_of(grad), features_of(final_grad), if_needed(x_grad),
                     if_needed(state_grad), partials.view_or_none().buffer.data});
      const auto add_rows = [&](int64_t first, int64_t count, const Tensor& total) {
        if (total.numel() == 0) return;
        const Shape sizes{slots, count, channels}, total_strides{1, count};
        const View rows{partials.view().buffer, sizes, partials.view().strides};
        const View sums{total.view().buffer, ShapeRef(sizes).subspan(1), total_strides};
        add_partials(backend, make_loop(sizes, {rows.advanced(first * channels), sums}, 0), 1);
      };
      add_rows(0, width, weight_grad), add_rows(width, 1, bias_grad);
    });
  }
  return {std::move(x_grad), std::move(weight_grad).to(weight_type),
          std::move(bias_grad).to(bias_type), std::move(state_grad).to(state_type)};
}

constexpr Binding kBindings[] = {
    {"causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, "
     "Tensor? initial_state=None, Tensor? cu_seqlens=None) -> (Tensor, Tensor)",
     boxed<causal_conv1d>},
    {"_causal_conv1d_backward(Tensor grad, Tensor? final_grad, Tensor x, Tensor weight, "
     "Tensor? bias, str? activation, Tensor? initial_state, Tensor? cu_seqlens, bool needs_x, "
     "bool needs_weight, bool needs_bias, bool needs_state) -> (Tensor, Tensor, Tensor, Tensor)",
     boxed<causal_conv1d_backward>},
};

}  // namespace

extern constinit const Family kCausalConv = kBindings;

}  // namespace fused_ops::ops
