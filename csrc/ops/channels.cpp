// group_norm, and the private operators that `patch` runs between convolutions.
#include "api/channels.h"

#include "api/partials.h"
#include "core/row_plan.h"
#include "ops/common/gate_options.h"
#include "ops/norms.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

PlaneSizes check_images(const Checks& checks, const Tensor& x) {
  checks.floating("x", x);
  const ShapeRef sizes = x.sizes();
  if (x.rank() < 2) {
    checks.fail("x must have shape [samples, channels, ...], but got ", describe(sizes));
  }
  if (sizes[1] > kWidestRow) {
    checks.fail("x must have at most ", kWidestRow, " channels, but got ", sizes[1]);
  }
  return {sizes[0], sizes[1], element_count(sizes.subspan(2))};
}

// The stride that leads through all positions in their order, if there is one.
std::optional<int64_t> position_stride(ShapeRef sizes, ShapeRef strides) {
  int64_t stride = 1, count = 1;
  for (size_t dim = sizes.size(); dim-- > 2; count *= sizes[dim]) {
    if (sizes[dim] == 1) continue;
    if (count == 1) stride = strides[dim];
    if (strides[dim] != stride * count) return {};
  }
  return stride;
}

Shape image_strides(ShapeRef sizes, bool is_channels_last) {
  if (!is_channels_last) return dense_strides(sizes, {});
  Shape moved(sizes.begin(), sizes.end());
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  Shape strides = dense_strides(moved, {});
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

// It may replace the tensor by a copy.
Planes planes_of(Tensor& images) {
  if (!position_stride(images.sizes(), images.view().strides)) {
    images = images.contiguous_copy(images.sizes());
  }
  const auto [buffer, sizes, strides] = images.view();
  const int64_t positions = element_count(sizes.subspan(2));
  // With one position, as after a linear layer, the channels are what is innermost.
  return {buffer, sizes[0] > 1 ? strides[0] : 0, sizes[1] > 1 ? strides[1] : 0,
          positions > 1 ? *position_stride(sizes, strides) : 0};
}

// A new tensor. A kernel writes it by way of another if its positions are out of order.
class Output {
 public:
  // Without a choice, it has the layout of `model`.
  Output(const Tensor& model, std::optional<bool> is_channels_last = {})
      : Output(model, is_channels_last ? image_strides(model.sizes(), *is_channels_last)
                                       : dense_strides(model.sizes(), {model.view()})) {}

  Output(const Tensor& model, const Shape& strides)
      : strides_(strides),
        is_direct_(position_stride(model.sizes(), strides_) || model.numel() == 0),
        tensor_(Tensor::empty(model.sizes(),
                              is_direct_ ? strides_ : dense_strides(model.sizes(), {}),
                              model.scalar_type(), model.device())) {}

  Planes planes() { return planes_of(tensor_); }
  Tensor finish() && {
    return is_direct_ ? std::move(tensor_) : tensor_.copy(tensor_.sizes(), strides_);
  }

 private:
  Shape strides_;
  bool is_direct_;
  Tensor tensor_;
};

// A value for each channel, and perhaps for each sample. It converts those that kernels cannot
// read.
Planes channel_values(OptionalTensor& values, const Tensor& x) {
  if (!values) return {};
  values = std::move(*values).to(readable_type(values->dtype(), arithmetic_type(x.dtype())));
  const auto [buffer, sizes, strides] = values->view();
  if (sizes.size() == 1) return {buffer, 0, strides[0]};
  return {buffer, sizes[0] > 1 ? strides[0] : 0, strides[1]};
}

// x + channel_addend + addend is what is normalized. The latter is [samples or 1, channels, 1,
// ...].
struct GroupNormCall {
  Tensor x;
  OptionalTensor weight, bias, channel_addend, addend;

  GroupNorm check(const Checks& checks, int64_t groups, double eps, OptionalText activation) const {
    const PlaneSizes sizes = check_images(checks, x);
    if (groups < 1 || sizes.channels % groups) {
      checks.fail("groups must be positive and divide the ", sizes.channels, " channels, but got ",
                  groups);
    }
    check_norm_options(checks, eps);
    const int index = optional_activation_index(checks, activation);
    check_parameter(checks, "weight", weight, sizes.channels, x.device());
    check_parameter(checks, "bias", bias, sizes.channels, x.device());
    check_parameter(checks, "channel_addend", channel_addend, sizes.channels, x.device());
    if (addend) {
      Shape wanted;
      wanted.resize(x.rank(), 1);
      wanted[0] = addend->rank() > 0 && addend->sizes()[0] == 1 ? 1 : sizes.samples;
      wanted[1] = sizes.channels;
      checks.floating("addend", *addend);
      checks.same_device("addend", *addend, "x", x.device());
      checks.shape("addend", *addend, wanted);
    }
    return {sizes, groups, eps, index};
  }

  void fill_in(GroupNorm& norm, const Tensor& moments) {
    norm.moments = reinterpret_cast<math::GroupMoments*>(moments.view().buffer.data);
    norm.x = planes_of(x);
    norm.weight = channel_values(weight, x), norm.bias = channel_values(bias, x);
    norm.addends[0] = channel_values(channel_addend, x),
    norm.addends[1] = channel_values(addend, x);
  }
};

// The result, and the moments of each group.
std::tuple<Tensor, Tensor> run_forward(GroupNormCall call, int64_t groups, double eps,
                                       OptionalText activation,
                                       std::optional<bool> is_channels_last) {
  GroupNorm norm = call.check(Checks("group_norm"), groups, eps, activation);
  Output result(call.x, is_channels_last);
  Tensor moments = Tensor::empty(Shape{norm.sizes.samples, groups, 2},
                                 ScalarType::of(DType::kFloat64), call.x.device());
  if (call.x.numel() == 0) {
    moments.fill(0);
  } else {
    call.fill_in(norm, moments);
    on_device(call.x.device(),
              [&](auto backend) { group_norm_forward(backend, norm, result.planes()); });
  }
  return {std::move(result).finish(), std::move(moments)};
}

std::tuple<Tensor, Tensor> group_norm_training(Tensor x, int64_t groups, OptionalTensor weight,
                                               OptionalTensor bias, double eps,
                                               OptionalText activation) {
  return run_forward({std::move(x), std::move(weight), std::move(bias)}, groups, eps, activation,
                     {});
}

Tensor group_norm(Tensor x, int64_t groups, OptionalTensor weight, OptionalTensor bias, double eps,
                  OptionalText activation) {
  return std::get<0>(group_norm_training(std::move(x), groups, std::move(weight), std::move(bias),
                                         eps, activation));
}

std::tuple<Tensor, Tensor> add_group_norm(Tensor x, int64_t groups, OptionalTensor weight,
                                          OptionalTensor bias, double eps, OptionalText activation,
                                          OptionalTensor channel_addend, OptionalTensor addend,
                                          bool is_channels_last) {
  return run_forward({std::move(x), std::move(weight), std::move(bias), std::move(channel_addend),
                      std::move(addend)},
                     groups, eps, activation, is_channels_last);
}

// Returns the gradients of x, the weight, the bias and the two addends. One that is not needed has
// no elements.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> group_norm_gradients(
    Tensor grad, Tensor moments, Tensor x, int64_t groups, OptionalTensor weight,
    OptionalTensor bias, double eps, OptionalText activation, OptionalTensor channel_addend,
    OptionalTensor addend, bool needs_x, bool needs_weight, bool needs_bias,
    bool needs_channel_addend, bool needs_addend) {
  const Checks checks("_group_norm_backward");
  GroupNormCall call{std::move(x), std::move(weight), std::move(bias), std::move(channel_addend),
                     std::move(addend)};
  GroupNorm norm = call.check(checks, groups, eps, activation);
  const Device device = call.x.device();
  const DType dtype = call.x.dtype(), arithmetic = arithmetic_type(dtype);
  const auto [samples, channels, positions] = norm.sizes;
  checks.gradient(grad, call.x.sizes(), device);
  checks.shape("moments", moments, Shape{samples, groups, 2});
  checks.same_device("moments", moments, "x", device);
  moments = std::move(moments).to(DType::kFloat64);
  if (!moments.is_contiguous()) moments = moments.contiguous_copy(moments.sizes());
  grad = std::move(grad).to(dtype);

  struct Total {
    DType dtype;
    Tensor tensor;
    Tensor finish() { return std::move(tensor).to(dtype); }
  };
  const auto total_for = [&](const OptionalTensor& like, bool needed) {
    const DType own = like ? like->dtype() : dtype;
    return Total{own, Tensor::empty(like && needed ? like->sizes() : ShapeRef(Shape{0}),
                                    ScalarType::of(readable_type(own, arithmetic)), device)};
  };
  Total totals[] = {total_for(call.weight, needs_weight), total_for(call.bias, needs_bias),
                    total_for(call.channel_addend, needs_channel_addend),
                    total_for(call.addend, needs_addend)};
  std::optional<Output> x_grad;
  if (needs_x) x_grad.emplace(call.x);
  if (call.x.numel() == 0) {
    for (Total& total : totals) total.tensor.fill(0);
  } else {
    call.fill_in(norm, moments);
    // A gradient from sum() repeats one element. A dense copy lets the kernel use its wide loads.
    if (is_broadcast(grad.view(), grad.sizes())) {
      grad = grad.copy(grad.sizes(), dense_strides(grad.sizes(), {call.x.view()}));
    }
    const Shape sizes{samples, channels}, strides{channels, 1};
    const Tensor terms =
        Tensor::empty(Shape{3, samples, channels}, ScalarType::of(arithmetic), device);
    const Planes grad_planes = planes_of(grad);
    on_device(device, [&](auto backend) {
      group_norm_backward(backend, norm, grad_planes, x_grad ? x_grad->planes() : Planes{},
                          terms.view().buffer);
      for (int k = 0; k < 4; ++k) {
        View total = totals[k].tensor.view_or_none();
        if (!total.buffer.data) continue;
        if (k == 3) total = {total.buffer, total.sizes.first(2), total.strides.first(2)};
        const View part = View{terms.view().buffer, sizes, strides}.advanced(std::min(k, 2) *
                                                                             sizes[0] * sizes[1]);
        add_partials(backend, make_loop(sizes, {part, total}, /*leader=*/0), 1);
      }
    });
  }
  return {x_grad ? std::move(*x_grad).finish() : total_for({}, false).finish(), totals[0].finish(),
          totals[1].finish(), totals[2].finish(), totals[3].finish()};
}

// PyTorch's sum also keeps the stride of a single sample, from which later layers guess the layout.
Shape strides_like(const Tensor& model) {
  Shape strides = dense_strides(model.sizes(), {model.view()});
  if (model.sizes()[0] == 1) strides[0] = model.view().strides[0];
  return strides;
}

// (x + bias + residual + residual_bias) * factor, with a bias for each channel. Without a choice of
// layout, it has the residual's.
Tensor add_channels(Tensor x, OptionalTensor bias, OptionalTensor residual,
                    OptionalTensor residual_bias, double factor,
                    std::optional<bool> is_channels_last) {
  const Checks checks("_add_channels");
  const PlaneSizes sizes = check_images(checks, x);
  check_parameter(checks, "bias", bias, sizes.channels, x.device());
  check_parameter(checks, "residual_bias", residual_bias, sizes.channels, x.device());
  if (residual) {
    checks.floating("residual", *residual);
    checks.same_device("residual", *residual, "x", x.device());
    checks.shape("residual", *residual, x.sizes());
    x = std::move(x).to(promote(x.dtype(), residual->dtype()));
    residual = std::move(*residual).to(x.dtype());
  }
  const Tensor& model = residual ? *residual : x;
  Output result = is_channels_last ? Output(x, is_channels_last) : Output(x, strides_like(model));
  if (x.numel() == 0) return std::move(result).finish();
  const PlaneSum sum{sizes,
                     factor,
                     planes_of(x),
                     residual ? planes_of(*residual) : Planes{},
                     {channel_values(bias, x), channel_values(residual_bias, x)},
                     result.planes()};
  on_device(x.device(), [&](auto backend) { add_planes(backend, sum); });
  return std::move(result).finish();
}

// activation(batch_norm(x) + residual), for inference. The result has the strides of x, if that is
// dense. Without statistics, only the weight and the bias remain of the norm.
Tensor activate_channels(Tensor x, OptionalTensor mean, OptionalTensor variance,
                         OptionalTensor weight, OptionalTensor bias, double eps,
                         OptionalTensor residual, OptionalText activation) {
  const Checks checks("_activate_channels");
  const PlaneSizes sizes = check_images(checks, x);
  const int index = optional_activation_index(checks, activation);
  check_parameter(checks, "mean", mean, sizes.channels, x.device());
  check_parameter(checks, "variance", variance, sizes.channels, x.device());
  check_parameter(checks, "weight", weight, sizes.channels, x.device());
  check_parameter(checks, "bias", bias, sizes.channels, x.device());
  if (residual) {
    checks.like_x("residual", *residual, x);
    checks.shape("residual", *residual, x.sizes());
  }
  Output result(x);
  if (x.numel() == 0) return std::move(result).finish();
  const PlaneSum sum{.sizes = sizes,
                     .factor = 1,
                     .x = planes_of(x),
                     .residual = residual ? planes_of(*residual) : Planes{},
                     .biases = {channel_values(bias, x)},
                     .result = result.planes(),
                     .mean = channel_values(mean, x),
                     .variance = channel_values(variance, x),
                     .weight = channel_values(weight, x),
                     .eps = eps,
                     .activation = index};
  on_device(x.device(), [&](auto backend) { add_planes(backend, sum); });
  return std::move(result).finish();
}

// The formula stands at ChannelNorm, in api/channels.h. The result has the layout of x.
Tensor channel_norm(Tensor x, OptionalTensor weight, OptionalTensor bias, bool is_centred,
                    double eps, double floor, double factor, OptionalText activation) {
  const Checks checks("_channel_norm");
  const PlaneSizes sizes = check_images(checks, x);
  const int index = optional_activation_index(checks, activation);
  check_parameter(checks, "weight", weight, sizes.channels, x.device());
  check_parameter(checks, "bias", bias, sizes.channels, x.device());
  Output result(x);
  if (x.numel() == 0) return std::move(result).finish();
  const ChannelNorm norm{sizes,
                         is_centred,
                         eps,
                         floor,
                         factor,
                         index,
                         planes_of(x),
                         channel_values(weight, x),
                         channel_values(bias, x),
                         result.planes()};
  on_device(x.device(), [&](auto backend) { normalize_channels(backend, norm); });
  return std::move(result).finish();
}

constexpr Binding kBindings[] = {
    {"group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps=1e-5, "
     "str? activation=None) -> Tensor",
     boxed<group_norm>},
    {"_group_norm_training(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, "
     "str? activation) -> (Tensor, Tensor)",
     boxed<group_norm_training>},
    {"_add_group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, "
     "str? activation, Tensor? channel_addend, Tensor? addend, bool is_channels_last) "
     "-> (Tensor, Tensor)",
     boxed<add_group_norm>},
    {"_group_norm_backward(Tensor grad, Tensor moments, Tensor x, int groups, Tensor? weight, "
     "Tensor? bias, float eps, str? activation, Tensor? channel_addend, Tensor? addend, "
     "bool needs_x, bool needs_weight, bool needs_bias, bool needs_channel_addend, "
     "bool needs_addend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     boxed<group_norm_gradients>},
    {"_add_channels(Tensor x, Tensor? bias, Tensor? residual, Tensor? residual_bias, float factor, "
     "bool? is_channels_last) -> Tensor",
     boxed<add_channels>},
    {"_activate_channels(Tensor x, Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, "
     "float eps, Tensor? residual, str? activation) -> Tensor",
     boxed<activate_channels>},
    {"_channel_norm(Tensor x, Tensor? weight, Tensor? bias, bool is_centred, float eps, "
     "float floor, float factor, str? activation) -> Tensor",
     boxed<channel_norm>},
};

}  // namespace

extern constinit const Family kChannels = kBindings;

}  // namespace fused_ops::ops
