#include "api/masked.h"

#include <utility>

#include "api/partials.h"
#include "ops/common/checks.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// The slice of x that the others copy from.
struct Source {
  int64_t dim, index;
  Shape sizes;

  View of(const Tensor& tensor) const {
    const View& view = tensor.view();
    return View{view.buffer, sizes, view.strides}.advanced(index * view.strides[dim]);
  }
};

// Without slices, there is nothing for `src` to name.
Source check_arguments(const Checks& checks, const Tensor& x, const Tensor& mask, int64_t src,
                       int64_t dim) {
  checks.has_dimensions("x", x);
  if (mask.dtype() != DType::kBool) {
    checks.fail("mask must be torch.bool, but got ", mask.scalar_type().name(),
                ". Pass mask.bool()");
  }
  if (mask.device() != x.device()) {
    checks.fail("mask must be on ", x.device().name(), " like x, but got ", mask.device().name(),
                ". Pass mask.to(x.device)");
  }
  checks.broadcasts_to("mask", mask, x.sizes());
  Source source{checks.index("dim", dim, x.rank()), 0, {x.sizes().begin(), x.sizes().end()}};
  const int64_t slices = std::exchange(source.sizes[source.dim], 1);
  if (slices > 0) source.index = checks.index("src", src, slices);
  return source;
}

void select(Device device, const View& if_set, const View& if_clear, const View& mask,
            const View& result) {
  const Loop loop = make_loop(result.sizes, {if_set, if_clear, mask, result}, /*leader=*/3);
  on_device(device, [&](auto backend) { select_bits(backend, loop); });
}

Tensor broadcast_mask(Tensor x, Tensor mask, int64_t src, int64_t dim) {
  const Source source = check_arguments(Checks("broadcast_mask"), x, mask, src, dim);
  Tensor result = Tensor::empty_like(x);
  if (x.numel() > 0) select(x.device(), source.of(x), x.view(), mask.view(), result.view());
  return result;
}

Tensor broadcast_mask_backward(Tensor grad, Tensor mask, int64_t src, int64_t dim) {
  const Checks checks("_broadcast_mask_backward");
  checks.floating("grad", grad);
  const Source source = check_arguments(checks, grad, mask, src, dim);
  Tensor x_grad = Tensor::empty_like(grad);
  if (grad.numel() == 0) return x_grad;

  const Device device = grad.device();
  const View of_source = source.of(x_grad);
  const Shape strides = dense_strides(source.sizes, {of_source});
  const auto sum_masked = [&](const Tensor& sums) {
    const Loop loop = make_loop(
        grad.sizes(), {grad.view(), mask.view(), x_grad.view(), sums.view()}, /*leader=*/2);
    on_device(device, [&](auto backend) { mask_and_sum(backend, loop); });
  };
  const int64_t mask_dim = source.dim - (grad.rank() - mask.rank());
  if (mask_dim < 0 || mask.sizes()[mask_dim] == 1) {
    // Each of the source's elements gets either a sum or its own gradient.
    const Tensor sums = Tensor::empty(source.sizes, strides, grad.scalar_type(), device);
    sum_masked(sums);
    select(device, sums.view(), source.of(grad), mask.view(), of_source);
    return x_grad;
  }

  // It may get both, which are added before they are rounded.
  const int64_t count = element_count(source.sizes);
  Shape both_sizes = source.sizes, both_strides = strides;
  both_sizes[source.dim] = 2, both_strides[source.dim] = count;
  const Tensor both = Tensor::empty(both_sizes, both_strides,
                                    ScalarType::of(arithmetic_type(grad.dtype())), device);
  sum_masked(both.alias(source.sizes, strides));
  both.alias(source.sizes, strides, count)
      .assign(x_grad.alias(source.sizes, of_source.strides,
                           source.index * of_source.strides[source.dim]));
  on_device(device, [&](auto backend) {
    add_partials(backend, make_loop(both_sizes, {both.view(), of_source}, /*leader=*/0), 1);
  });
  return x_grad;
}

Tensor broadcast_mask_of_rows(Tensor x, Tensor mask, int64_t src) {
  return broadcast_mask(std::move(x), std::move(mask), src, /*dim=*/0);
}

constexpr Binding kBindings[] = {
    {"broadcast_mask(Tensor x, Tensor mask, int src=0) -> Tensor", boxed<broadcast_mask_of_rows>},
    {"broadcast_mask.dim(Tensor x, Tensor mask, int src=0, int dim=0) -> Tensor",
     boxed<broadcast_mask>},
    {"_broadcast_mask_backward.dim(Tensor grad, Tensor mask, int src, int dim) -> Tensor",
     boxed<broadcast_mask_backward>},
};

}  // namespace

extern constinit const Family kMasked = kBindings;

}  // namespace fused_ops::ops
