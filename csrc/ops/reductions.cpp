#include "api/reductions.h"

#include "ops/common/checks.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// How the sums' shape relates to x's. As in torch.sum, a scalar counts as having one dimension.
class SummedDim {
 public:
  SummedDim(const Checks& checks, const Tensor& x, int64_t dim, bool keepdim)
      : dim_(checks.index("dim", dim, std::max<int64_t>(x.rank(), 1))),
        dropped_(!keepdim && x.rank() > 0),
        sizes_(x.sizes().begin(), x.sizes().end()) {
    if (x.rank() > 0) sizes_[dim_] = 1;
  }

  // The sums' sizes with the summed dimension kept.
  const Shape& sizes() const { return sizes_; }

  // Turns sizes or strides with the summed dimension into those of the result, and back.
  Shape drop(Shape values) const {
    if (dropped_) values.erase(dim_);
    return values;
  }

  Shape restore(ShapeRef strides) const {
    Shape values(strides.begin(), strides.end());
    if (dropped_) values.insert(dim_, 0);
    return values;
  }

 private:
  int64_t dim_;
  bool dropped_;
  Shape sizes_;
};

Tensor forward(const Tensor& x, int64_t dim, bool keepdim, Text approximate, bool widened) {
  const Checks checks("gelu_sum");
  const int gelu = checks.approximation(approximate);
  checks.floating("x", x);
  const SummedDim summed(checks, x, dim, keepdim);
  const Shape strides = dense_strides(summed.sizes(), {View{{}, summed.sizes(), x.view().strides}});
  const ScalarType type = ScalarType::of(widened ? arithmetic_type(x.dtype()) : x.dtype());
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

Tensor gelu_sum(Tensor x, int64_t dim, bool keepdim, Text approximate) {
  return forward(x, dim, keepdim, approximate, /*widened=*/false);
}

// What autocast calls: it returns at least float32.
Tensor gelu_sum_widened(Tensor x, int64_t dim, bool keepdim, Text approximate) {
  return forward(x, dim, keepdim, approximate, /*widened=*/true);
}

Tensor gelu_sum_backward(Tensor grad, Tensor x, int64_t dim, bool keepdim, Text approximate) {
  const Checks checks("_gelu_sum_backward");
  const int gelu = checks.approximation(approximate);
  checks.floating("x", x);
  const SummedDim summed(checks, x, dim, keepdim);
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
     boxed<gelu_sum>},
    {"_gelu_sum_widened(Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<gelu_sum_widened>},
    {"_gelu_sum_backward(Tensor grad, Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
     boxed<gelu_sum_backward>},
};

}  // namespace

extern constinit const Family kReductions = kBindings;

}  // namespace fused_ops::ops
