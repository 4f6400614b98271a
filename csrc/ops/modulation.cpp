// Norms whose scale and shift broadcast, with or without a gated residual before them.
#include "api/modulation.h"

#include "ops/norms.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;

struct Modulators {
  OptionalTensor gate, scale, shift;

  std::array<OptionalTensor*, 3> all() { return {&gate, &scale, &shift}; }

  void check(const Checks& checks, ShapeRef sizes, Device device) {
    for (int k = 0; const char* name : {"gate", "scale", "shift"}) {
      const OptionalTensor& tensor = *all()[k++];
      if (!tensor) continue;
      checks.floating(name, *tensor);
      checks.same_device(name, *tensor, "x", device);
      checks.broadcasts_to(name, *tensor, sizes);
    }
  }

  // Gives all the dtype that the kernels take beside results of dtype `main`.
  void convert(DType main) {
    const auto differs = [&](OptionalTensor* each) { return *each && (*each)->dtype() != main; };
    if (std::ranges::none_of(all(), differs)) return;
    for (OptionalTensor* each : all()) {
      if (*each) *each = std::move(**each).to(arithmetic_type(main));
    }
  }
};

Tensor* pointer_to(OptionalTensor& tensor) { return tensor ? &*tensor : nullptr; }

Modulation modulation_of(const Checks& checks, Text norm, double eps, double offset) {
  constexpr const char* kNorms[] = {"rms", "layer"};
  const bool is_centred = checks.choice("norm", norm, kNorms);
  check_norm_options(checks, eps, offset);
  return {is_centred, eps, offset};
}

// One of `result` and `sum` may be null.
void run_forward(Tensor x, OptionalTensor residual, Modulators by, const Modulation& modulation,
                 const Tensor* result, const Tensor* sum) {
  const Tensor& model = result ? *result : *sum;
  if (model.numel() == 0) return;
  const DType dtype = model.dtype();
  x = std::move(x).to(readable_type(x.dtype(), arithmetic_type(dtype)));
  // A tensor without dimensions has no say in the result's dtype, so it may be the wider one.
  if (promote(x.dtype(), dtype) != dtype) x = std::move(x).to(dtype);
  if (residual) residual = std::move(*residual).to(dtype);
  by.convert(dtype);
  const auto view = [](const Tensor* tensor) { return tensor ? tensor->view() : View{}; };
  const auto inputs = {&x, pointer_to(residual), pointer_to(by.gate), pointer_to(by.scale),
                       pointer_to(by.shift)};
  const Loop rows = indexable_rows(model.sizes(), model.view().strides, inputs, [&] {
    return make_rows(model.sizes(),
                     {x.view(), view_of(residual), view_of(by.gate), view_of(by.scale),
                      view_of(by.shift), view(result), view(sum)},
                     result ? ModulatedForward::kResult : ModulatedForward::kSum);
  });
  on_device(model.device(), [&](auto backend) { modulated_forward(backend, rows, modulation); });
}

Tensor modulated_norm(Tensor x, Tensor scale, OptionalTensor shift, Text norm, double eps,
                      double offset) {
  const Checks checks("modulated_norm");
  checks.rows("x", x);
  const Modulation modulation = modulation_of(checks, norm, eps, offset);
  Modulators by{{}, std::move(scale), std::move(shift)};
  by.check(checks, x.sizes(), x.device());
  Tensor result = Tensor::empty_like(x);
  run_forward(std::move(x), {}, std::move(by), modulation, &result, nullptr);
  return result;
}

// Checks the residual, which broadcasts to x.
Tensor empty_sum(const Checks& checks, const Tensor& x, const Tensor& residual) {
  checks.rows("x", x);
  checks.rows("residual", residual);
  checks.same_device("residual", residual, "x", x.device());
  checks.broadcasts_to("residual", residual, x.sizes());
  return Tensor::empty(x.sizes(), dense_strides(x.sizes(), {x.view()}),
                       ScalarType::of(promote(x.dtype(), residual.dtype())), x.device());
}

TwoTensors add_modulated_norm(Tensor x, Tensor residual, OptionalTensor gate, Tensor scale,
                              OptionalTensor shift, Text norm, double eps, double offset) {
  const Checks checks("add_modulated_norm");
  Tensor sum = empty_sum(checks, x, residual), result = Tensor::empty_like(sum);
  const Modulation modulation = modulation_of(checks, norm, eps, offset);
  Modulators by{std::move(gate), std::move(scale), std::move(shift)};
  by.check(checks, x.sizes(), x.device());
  run_forward(std::move(x), std::move(residual), std::move(by), modulation, &result, &sum);
  return {std::move(result), std::move(sum)};
}

Tensor gated_add(Tensor x, Tensor residual, Tensor gate) {
  const Checks checks("_gated_add");
  Tensor sum = empty_sum(checks, x, residual);
  Modulators by{std::move(gate)};
  by.check(checks, x.sizes(), x.device());
  run_forward(std::move(x), std::move(residual), std::move(by), {}, nullptr, &sum);
  return sum;
}

TwoTensors add_layer_norm(Tensor x, Tensor residual, OptionalTensor weight, OptionalTensor bias,
                          double eps) {
  const Checks checks("add_layer_norm");
  checks.rows("x", x);
  checks.rows("residual", residual);
  checks.same_device("residual", residual, "x", x.device());
  const Combined both = combine(checks, "x", x, "residual", residual);
  check_norm_options(checks, eps);
  check_parameter(checks, "weight", weight, both.sizes.back(), both.device);
  check_parameter(checks, "bias", bias, both.sizes.back(), both.device);
  Tensor result = both.empty(both.promoted), sum = both.empty(both.promoted);
  if (residual.dtype() != both.promoted) std::swap(x, residual);  // That spares a wider copy.
  const Modulation modulation{/*is_centred=*/true, eps, /*offset=*/weight ? 0. : 1.};
  run_forward(std::move(x), std::move(residual), {{}, std::move(weight), std::move(bias)},
              modulation, &result, &sum);
  return {std::move(result), std::move(sum)};
}

// The sizes that make_grouped_rows takes: no modulator changes within a group.
Shape groups_of(ShapeRef sizes, Modulators& by) {
  Shape groups(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const int64_t from_end = sizes.size() - dim;
    const auto changes = [&](OptionalTensor* each) {
      return *each && (*each)->rank() >= from_end && (*each)->sizes().end()[-from_end] != 1;
    };
    groups[dim] = from_end == 1 || std::ranges::any_of(by.all(), changes) ? sizes[dim] : 1;
  }
  return groups;
}

// Gives the gradients of the norm's input (which is the residual's), x, the gate, the scale and the
// shift. One that is not needed has no elements. Without a gate, that of x is the first one too.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> modulated_gradients(
    OptionalTensor grad, OptionalTensor sum_grad, OptionalTensor input, OptionalTensor x,
    OptionalTensor gate, OptionalTensor scale, OptionalTensor shift, Text norm, double eps,
    double offset, bool needs_input, bool needs_x, bool needs_gate, bool needs_scale,
    bool needs_shift) {
  const Checks checks("_modulated_norm_backward");
  Modulation modulation = modulation_of(checks, norm, eps, offset);
  if (grad ? !input : !sum_grad) checks.fail("it needs grad with input, or sum_grad");
  if (needs_gate && gate && !x) checks.fail("the gate's gradient needs x");
  if (!grad) input.reset(), modulation.eps = 1;  // Rows of zeros then add nothing.
  const Tensor model = (input ? *input : *sum_grad).detached();
  checks.rows("input", model);
  const ShapeRef sizes = model.sizes();
  const DType dtype = model.dtype();
  if (!needs_gate || !gate) x.reset();
  for (OptionalTensor* each : {&grad, &sum_grad, &x}) {
    if (!*each) continue;
    checks.gradient(**each, sizes, model.device());
    *each = std::move(**each).to(dtype);
  }
  Modulators by{std::move(gate), std::move(scale), std::move(shift)};
  by.check(checks, sizes, model.device());

  const auto empty = [&](const OptionalTensor& like, bool needed) {
    const DType own = readable_type(like ? like->dtype() : dtype, arithmetic_type(dtype));
    return Tensor::empty(like && needed ? like->sizes() : ShapeRef(Shape{0}), ScalarType::of(own),
                         model.device());
  };
  const auto dtype_of = [&](const OptionalTensor& like) { return like ? like->dtype() : dtype; };
  const DType dtypes[] = {dtype_of(by.gate), dtype_of(by.scale), dtype_of(by.shift)};
  Tensor gate_grad = empty(by.gate, needs_gate), scale_grad = empty(by.scale, needs_scale);
  Tensor shift_grad = empty(by.shift, needs_shift);
  Tensor input_grad = needs_input ? Tensor::empty_like(model) : empty({}, false);
  Tensor x_grad = needs_x && by.gate ? Tensor::empty_like(model) : empty({}, false);
  if (model.numel() == 0) {
    gate_grad.fill(0), scale_grad.fill(0), shift_grad.fill(0);
  } else {
    const Shape groups = groups_of(sizes, by);
    by.shift.reset();
    by.convert(dtype);
    const auto walk = [&] {
      return make_grouped_rows(
          sizes, groups,
          {view_of(input), view_of(grad), view_of(sum_grad), view_of(x), view_of(by.gate),
           view_of(by.scale), input_grad.view_or_none(), x_grad.view_or_none()});
    };
    Loop rows = walk();
    const bool has_many_axes = rows.axes.size() > 1 + kMaxIndexedAxes;
    if (has_many_axes) {  // Those of contiguous tensors merge.
      for (Tensor* each : {pointer_to(input), pointer_to(grad), pointer_to(sum_grad), pointer_to(x),
                           pointer_to(by.gate), pointer_to(by.scale), &input_grad, &x_grad}) {
        if (each) *each = each->contiguous_copy(each->sizes());
      }
      if ((rows = walk()).axes.size() > 1 + kMaxIndexedAxes) {
        checks.fail("gate, scale and shift must broadcast in at most ", kMaxIndexedAxes,
                    " runs of dimensions");
      }
    }
    const GroupTotals<3> totals{
        groups, {scale_grad.view_or_none(), shift_grad.view_or_none(), gate_grad.view_or_none()}};
    on_device(model.device(),
              [&](auto backend) { modulated_backward(backend, rows, modulation, totals); });
    for (Tensor* each : {&input_grad, &x_grad}) {
      if (!has_many_axes || each->numel() == 0) continue;
      *each = each->copy(sizes, dense_strides(sizes, {model.view()}));
    }
  }
  return {std::move(input_grad), std::move(x_grad), std::move(gate_grad).to(dtypes[0]),
          std::move(scale_grad).to(dtypes[1]), std::move(shift_grad).to(dtypes[2])};
}

constexpr Binding kBindings[] = {
    {"add_layer_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps=1e-5) "
     "-> (Tensor, Tensor)",
     boxed<add_layer_norm>},
    {R"(modulated_norm(Tensor x, Tensor scale, Tensor? shift, str norm="layer", float eps=1e-6,
                       float offset=1.0) -> Tensor)",
     boxed<modulated_norm>},
    {R"(add_modulated_norm(Tensor x, Tensor residual, Tensor? gate, Tensor scale, Tensor? shift,
                           str norm="layer", float eps=1e-6, float offset=1.0) -> (Tensor, Tensor))",
     boxed<add_modulated_norm>},
    {"_gated_add(Tensor x, Tensor residual, Tensor gate) -> Tensor", boxed<gated_add>},
    {"_modulated_norm_backward(Tensor? grad, Tensor? sum_grad, Tensor? input, Tensor? x, "
     "Tensor? gate, Tensor? scale, Tensor? shift, str norm, float eps, float offset, "
     "bool needs_input, bool needs_x, bool needs_gate, bool needs_scale, bool needs_shift) "
     "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     boxed<modulated_gradients>},
};

}  // namespace

extern constinit const Family kModulation = kBindings;

}  // namespace fused_ops::ops
