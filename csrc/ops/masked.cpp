#include "api/masked.h"

#include <algorithm>

#include "ops/common/checks.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// Returns `src` counted from the start. Without rows, there is nothing for it to name.
int64_t check_arguments(const Checks& checks, const Tensor& x, const Tensor& mask, int64_t src) {
  checks.has_dimensions("x", x);
  if (mask.dtype() != DType::kBool) {
    checks.fail("mask must be torch.bool, but got ", mask.scalar_type().name(),
                ". Pass mask.bool()");
  }
  if (mask.device() != x.device()) {
    checks.fail("mask must be on ", x.device().name(), " like x, but got ", mask.device().name(),
                ". Pass mask.to(x.device)");
  }
  const ShapeRef row = x.sizes().subspan(1);
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  if (mask.rank() >= x.rank() || !std::ranges::equal(mask.sizes(), row.last(mask.rank()), fits)) {
    checks.fail("mask must broadcast to one row of x, shape ", describe(row), ", but got ",
                describe(mask.sizes()));
  }
  return x.sizes()[0] == 0 ? 0 : checks.index("src", src, x.sizes()[0]);
}

View row_of(const Tensor& tensor, int64_t row) {
  const View& view = tensor.view();
  return View{view.buffer, view.sizes.subspan(1), view.strides.subspan(1)}.advanced(
      row * view.strides[0]);
}

void select(Device device, const View& if_set, const View& if_clear, const View& mask,
            const View& result) {
  const Loop loop = make_loop(result.sizes, {if_set, if_clear, mask, result}, /*leader=*/3);
  on_device(device, [&](auto backend) { select_bits(backend, loop); });
}

Tensor broadcast_mask(Tensor x, Tensor mask, int64_t src) {
  src = check_arguments(Checks("broadcast_mask"), x, mask, src);
  Tensor result = Tensor::empty_like(x);
  if (x.numel() > 0) select(x.device(), row_of(x, src), x.view(), mask.view(), result.view());
  return result;
}

Tensor broadcast_mask_backward(Tensor grad, Tensor mask, int64_t src) {
  const Checks checks("_broadcast_mask_backward");
  checks.floating("grad", grad);
  src = check_arguments(checks, grad, mask, src);
  Tensor x_grad = Tensor::empty_like(grad);
  if (grad.numel() == 0) return x_grad;

  const View source = row_of(x_grad, src);
  const Tensor sums = Tensor::empty(source.sizes, dense_strides(source.sizes, {source}),
                                    grad.scalar_type(), grad.device());
  const Loop loop =
      make_loop(grad.sizes(), {grad.view(), mask.view(), x_grad.view(), sums.view()}, /*leader=*/2);
  on_device(grad.device(), [&](auto backend) { mask_and_sum(backend, loop); });
  select(grad.device(), sums.view(), row_of(grad, src), mask.view(), source);
  return x_grad;
}

constexpr Binding kBindings[] = {
    {"broadcast_mask(Tensor x, Tensor mask, int src=0) -> Tensor", boxed<broadcast_mask>},
    {"_broadcast_mask_backward(Tensor grad, Tensor mask, int src) -> Tensor",
     boxed<broadcast_mask_backward>},
};

}  // namespace

extern constinit const Family kMasked = kBindings;

}  // namespace fused_ops::ops
