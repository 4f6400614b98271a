#include "api/rotations.h"

#include "ops/norms.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

constexpr const char* kPairNames[] = {"halves", "adjacent"};

void check_table(const Checks& checks, const char* name, const Tensor& table, const char* x_name,
                 const Tensor& x, int64_t width) {
  checks.floating(name, table);
  checks.has_dimensions(name, table);
  checks.same_device(name, table, x_name, x.device());
  const ShapeRef sizes = table.sizes();
  if (sizes.back() != width && sizes.back() != width / 2) {
    checks.fail(name, " must end in ", width, " or ", width / 2, " features, but got shape ",
                describe(sizes));
  }
  const auto broadcasts = [](int64_t size, int64_t whole) { return size == whole || size == 1; };
  if (table.rank() > x.rank() ||
      !std::equal(sizes.rbegin() + 1, sizes.rend(), x.sizes().rbegin() + 1, broadcasts)) {
    checks.fail(name, " must broadcast to ", x_name, " before the last dimension, but got shapes ",
                describe(sizes), " and ", describe(x.sizes()));
  }
}

Rotation check(const Checks& checks, const char* name, const Tensor& x, const Tensor& cos,
               const Tensor& sin, Text pairs, std::optional<int64_t> given_width) {
  const bool is_adjacent = checks.choice("pairs", pairs, kPairNames);
  checks.rows(name, x);
  const int64_t features = x.sizes().back(), width = given_width.value_or(features);
  if (!given_width && width % 2) {
    checks.fail(name, " must have an even number of features, but got ", width);
  }
  if (width % 2 || width < 0 || width > features) {
    checks.fail("width must be even, and from 0 to the ", features, " features of ", name,
                ", but got ", width);
  }
  check_table(checks, "cos", cos, name, x, width);
  check_table(checks, "sin", sin, name, x, width);
  if (cos.sizes().back() != sin.sizes().back()) {
    checks.fail("sin must end in ", cos.sizes().back(), " features like cos, but got shape ",
                describe(sin.sizes()));
  }
  return {.is_adjacent = is_adjacent, .is_per_pair = cos.sizes().back() != width, .width = width};
}

// Both tables in one dtype that the kernels can read beside tensors of `x_dtype`.
class Tables {
 public:
  Tables(const Tensor& cos, const Tensor& sin, DType x_dtype) {
    const DType dtype = readable_type(promote(cos.dtype(), sin.dtype()), arithmetic_type(x_dtype));
    const auto read = [&](const Tensor& given, OptionalTensor& copy) {
      // Every other entry of a table, as some models take them, would cost x its wide loads.
      const bool is_dense = given.view().strides.back() <= 1;
      if (given.dtype() == dtype && is_dense) return given.view();
      Tensor dense = is_dense ? given.detached() : given.detached().contiguous_copy(given.sizes());
      return (copy = std::move(dense).to(dtype))->view();
    };
    cos_ = read(cos, copies_[0]);
    sin_ = read(sin, copies_[1]);
  }
  Tables(const Tables&) = delete;

  const View& cos() const { return cos_; }
  const View& sin() const { return sin_; }

 private:
  OptionalTensor copies_[2];
  View cos_, sin_;
};

// The tensors have one dtype, and are replaced by their results.
void run(std::span<Tensor> tensors, const Tensor& cos, const Tensor& sin,
         const Rotation& rotation) {
  const Tables tables(cos, sin, tensors[0].dtype());
  OptionalTensor inputs[2];
  Loop loops[2];
  size_t count = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    inputs[i] = std::move(tensors[i]);
    const Tensor& result = tensors[i] = Tensor::empty_like(*inputs[i]);
    if (result.numel() == 0) continue;
    loops[count++] =
        make_rows(result.sizes(), {inputs[i]->view(), tables.cos(), tables.sin(), result.view()},
                  /*leader=*/3);
  }
  if (count > 0) {
    on_device(cos.device(), [&](auto backend) { rotate(backend, {loops, count}, rotation); });
  }
}

template <bool kTransposed>
Tensor rotary(Tensor x, Tensor cos, Tensor sin, Text pairs, std::optional<int64_t> width) {
  Rotation rotation = check(Checks("rotary"), "x", x, cos, sin, pairs, width);
  rotation.is_transposed = kTransposed;
  run({&x, 1}, cos, sin, rotation);
  return x;
}

template <bool kTransposed>
std::tuple<Tensor, Tensor> rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, Text pairs,
                                     std::optional<int64_t> width) {
  const Checks checks("rotary_qk");
  Rotation of_q = check(checks, "q", q, cos, sin, pairs, width);
  Rotation of_k = check(checks, "k", k, cos, sin, pairs, width);
  of_q.is_transposed = of_k.is_transposed = kTransposed;
  Tensor both[] = {std::move(q), std::move(k)};
  if (both[0].dtype() == both[1].dtype() && of_q.width == of_k.width) {
    run(both, cos, sin, of_q);
  } else {
    run({both, 1}, cos, sin, of_q);
    run({both + 1, 1}, cos, sin, of_k);
  }
  return {std::move(both[0]), std::move(both[1])};
}

// Where there is no kernel for the whole, its two halves meet in the type of the arithmetic.
Tensor rms_rotary(Tensor x, OptionalTensor weight, Tensor cos, Tensor sin, double eps,
                  double offset, Text pairs, std::optional<int64_t> width) {
  const Checks checks("rms_rotary");
  const Rotation rotation = check(checks, "x", x, cos, sin, pairs, width);
  const DType dtype = x.dtype();
  NormParameters parameters(checks, x.sizes(), x.device(), dtype, /*is_centred=*/false,
                            std::move(weight), {}, eps, offset);
  Tensor result = Tensor::empty_like(x);
  if (result.numel() == 0) return result;
  const Tables tables(cos, sin, dtype);
  const Loop rows =
      make_rows(x.sizes(), {x.view(), tables.cos(), tables.sin(), result.view()}, /*leader=*/3);
  bool is_done = false;
  on_device(x.device(), [&](auto backend) {
    is_done = rms_rotary_forward(backend, rows, parameters.norm(), rotation);
  });
  if (is_done) return result;
  parameters.widen();
  Tensor wide = normalize(parameters, std::move(x), arithmetic_type(dtype));
  run({&wide, 1}, cos, sin, rotation);
  result.assign(wide);
  return result;
}

// Returns the gradients of x and the weight. One that is not needed has no elements.
std::tuple<Tensor, Tensor> rms_rotary_gradients(Tensor grad, Tensor x, OptionalTensor weight,
                                                Tensor cos, Tensor sin, double eps, double offset,
                                                Text pairs, std::optional<int64_t> width,
                                                bool needs_x, bool needs_weight) {
  const Checks checks("_rms_rotary_backward");
  Rotation rotation = check(checks, "x", x, cos, sin, pairs, width);
  rotation.is_transposed = true;
  checks.gradient(grad, x.sizes(), x.device());
  const DType dtype = x.dtype();
  grad = std::move(grad).to(dtype);
  if (x.numel() > 0) {
    const NormParameters parameters(checks, x.sizes(), x.device(), dtype, /*is_centred=*/false,
                                    weight ? OptionalTensor(weight->detached()) : std::nullopt, {},
                                    eps, offset);
    Tensor x_grad =
        needs_x ? Tensor::empty_like(x) : Tensor::empty(Shape{0}, x.scalar_type(), x.device());
    Tensor weight_grad = parameters.empty_gradient(0, needs_weight, x);
    const Tables tables(cos, sin, dtype);
    const Loop rows = make_rows(
        x.sizes(), {x.view(), tables.cos(), tables.sin(), x_grad.view_or_none(), grad.view()},
        /*leader=*/0);
    bool is_done = false;
    on_device(x.device(), [&](auto backend) {
      is_done = rms_rotary_backward(backend, rows, parameters.norm(), rotation,
                                    weight_grad.view_or_none().buffer);
    });
    if (is_done) return {std::move(x_grad), parameters.finish_gradient(0, std::move(weight_grad))};
  }
  grad = std::move(grad).to(arithmetic_type(dtype));
  run({&grad, 1}, cos, sin, rotation);
  auto grads = norm_gradients(std::move(grad), {}, std::move(x), std::move(weight), {}, eps, offset,
                              /*is_centred=*/false, needs_x, needs_weight, /*needs_bias=*/false);
  return {std::move(std::get<0>(grads)), std::move(std::get<1>(grads))};
}

constexpr Binding kBindings[] = {
    {"rms_rotary(Tensor x, Tensor? weight, Tensor cos, Tensor sin, float eps=1e-6, "
     R"(float offset=0.0, str pairs="halves", int? width=None) -> Tensor)",
     boxed<rms_rotary>},
    {"_rms_rotary_backward(Tensor grad, Tensor x, Tensor? weight, Tensor cos, Tensor sin, "
     "float eps, float offset, str pairs, int? width, bool needs_x, bool needs_weight) "
     "-> (Tensor, Tensor)",
     boxed<rms_rotary_gradients>},
    {R"(rotary(Tensor x, Tensor cos, Tensor sin, str pairs="halves", int? width=None) -> Tensor)",
     boxed<rotary<false>>},
    {R"(rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, str pairs="halves", )"
     "int? width=None) -> (Tensor, Tensor)",
     boxed<rotary_qk<false>>},
    {"_rotary_backward(Tensor grad, Tensor cos, Tensor sin, str pairs, int? width) -> Tensor",
     boxed<rotary<true>>},
    {"_rotary_qk_backward(Tensor q_grad, Tensor k_grad, Tensor cos, Tensor sin, str pairs, "
     "int? width) -> (Tensor, Tensor)",
     boxed<rotary_qk<true>>},
};

}  // namespace

extern constinit const Family kRotations = kBindings;

}  // namespace fused_ops::ops
