#include "api/rotations.h"

#include "ops/common/checks.h"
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

// The tensors have one dtype, and are replaced by their results.
void run(std::span<Tensor> tensors, const Tensor& cos, const Tensor& sin,
         const Rotation& rotation) {
  const DType table_dtype =
      readable_type(promote(cos.dtype(), sin.dtype()), arithmetic_type(tensors[0].dtype()));
  OptionalTensor copies[2];
  const auto table = [&](const Tensor& given, OptionalTensor& copy) {
    if (given.dtype() == table_dtype) return given.view();
    return (copy = given.detached().to(table_dtype))->view();
  };
  const View cosines = table(cos, copies[0]), sines = table(sin, copies[1]);

  OptionalTensor inputs[2];
  Loop loops[2];
  size_t count = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    inputs[i] = std::move(tensors[i]);
    const Tensor& result = tensors[i] = Tensor::empty_like(*inputs[i]);
    if (result.numel() == 0) continue;
    loops[count++] =
        make_rows(result.sizes(), {inputs[i]->view(), cosines, sines, result.view()}, /*leader=*/3);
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

constexpr Binding kBindings[] = {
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
