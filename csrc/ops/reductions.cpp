#include "api/reductions.h"

#include <algorithm>

#include "ops/common/checks.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// How the sums' shape relates to x's. As in torch.sum, a scalar counts as having one dimension, and
// no dimensions stand for all.
class SummedDims {
 public:
  SummedDims(const Checks& checks, const Tensor& x, ShapeRef dims, bool keepdim)
      : sizes_(x.sizes().begin(), x.sizes().end()) {
    Shape summed;
    for (int64_t given : dims) {
      const int64_t dim = checks.index("dim", given, std::max<int64_t>(x.rank(), 1));
      if (std::ranges::count(summed, dim)) checks.fail("dim names dimension ", dim, " twice");
      summed.push_back(dim);
    }
    for (int64_t dim = 0; dim < x.rank(); ++dim) {
      if (!dims.empty() && !std::ranges::count(summed, dim)) continue;
      sizes_[dim] = 1;
      if (!keepdim) dropped_.push_back(dim);
    }
  }

  // The sums' sizes with the summed dimensions kept.
  const Shape& sizes() const { return sizes_; }

  // Turns sizes or strides with the summed dimensions into those of the result, and back.
  Shape drop(Shape values) const {
    for (size_t i = 0; i < dropped_.size(); ++i) values.erase(dropped_[i] - i);
    return values;
  }

  Shape restore(ShapeRef strides) const {
    Shape values(strides.begin(), strides.end());
    for (int64_t dim : dropped_) values.insert(dim, 0);
    return values;
  }

 private:
  Shape sizes_, dropped_;
};

Shape listed(int64_t dim) { return {dim}; }
Shape listed(const OptionalInts& dims) { return dims.value_or(Shape{}); }

// Under autocast, the result is widened to at least float32.
template <class Dims, bool kIsWidened>
Tensor gelu_sum(Tensor x, Dims dims, bool keepdim, Text approximate) {
  const Checks checks("gelu_sum");
  const int gelu = checks.approximation(approximate);
  checks.floating("x", x);
  const SummedDims summed(checks, x, listed(dims), keepdim);
  const Shape strides = dense_strides(summed.sizes(), {View{{}, summed.sizes(), x.view().strides}});
  const ScalarType type = ScalarType::of(kIsWidened ? arithmetic_type(x.dtype()) : x.dtype());
  Tensor result =
      Tensor::empty(summed.drop(summed.sizes()), summed.drop(strides), type, x.device());
  if (x.numel() == 0) {
    result.fill(0);
    return result;
  }
  const View sums{result.view().buffer, summed.sizes(), strides};
  const Loop loop = make_loop(x.sizes(), {x.view(), sums}, /*leader=*/0);
  on_device(x.device(), [&](auto backend) { gelu_sum_forward(backend, loop, gelu); });
  return result;
}

template <class Dims>
Tensor gelu_sum_backward(Tensor grad, Tensor x, Dims dims, bool keepdim, Text approximate) {
  const Checks checks("_gelu_sum_backward");
  const int gelu = checks.approximation(approximate);
  checks.floating("x", x);
  const SummedDims summed(checks, x, listed(dims), keepdim);
  checks.gradient(grad, summed.drop(summed.sizes()), x.device());
  Tensor x_grad = Tensor::empty_like(x);
  if (x.numel() == 0) return x_grad;
  const Tensor incoming = std::move(grad).to(same_or_wider(x.dtype(), grad.dtype()));
  const Shape strides = summed.restore(incoming.view().strides);
  const View spread{incoming.view().buffer, summed.sizes(), strides};
  const Loop loop = make_loop(x.sizes(), {x.view(), spread, x_grad.view()}, /*leader=*/2);
  on_device(x.device(), [&](auto backend) { fused_ops::gelu_sum_backward(backend, loop, gelu); });
  return x_grad;
}

constexpr Binding kBindings[] = {
    {R"(gelu_sum(Tensor x, int dim=0, bool keepdim=False, str approximate="none") -> Tensor)",
     boxed<gelu_sum<int64_t, false>>},
    {R"(gelu_sum.dims(Tensor x, int[]? dim, bool keepdim=False, str approximate="none") -> Tensor)",
     boxed<gelu_sum<OptionalInts, false>>},
    {"_gelu_sum_widened(Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<gelu_sum<int64_t, true>>},
    {"_gelu_sum_widened.dims(Tensor x, int[]? dim, bool keepdim, str approximate) -> Tensor",
     boxed<gelu_sum<OptionalInts, true>>},
    {"_gelu_sum_backward(Tensor grad, Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<gelu_sum_backward<int64_t>>},
    {"_gelu_sum_backward.dims(Tensor grad, Tensor x, int[]? dim, bool keepdim, str approximate) -> "
     "Tensor",
     boxed<gelu_sum_backward<OptionalInts>>},
};

}  // namespace

extern constinit const Family kReductions = kBindings;

}  // namespace fused_ops::ops
