#include "ops/common/matrices.h"

#include <utility>

#include "core/linear_plan.h"
#include "shim/device.h"

namespace fused_ops {
namespace {

ShapeRef leading(ShapeRef values) { return values.first(values.size() - 1); }

}  // namespace

Tensor as_rows(const Tensor& tensor) {
  const ShapeRef rows = leading(tensor.sizes()), strides = tensor.view().strides;
  const Shape sizes{element_count(rows), tensor.sizes().back()};
  const Shape dense = dense_strides(sizes, {});
  if (tensor.numel() == 0) return tensor.alias(sizes, dense);

  // A loop merges the dimensions that continue each other, in the order of a contiguous tensor.
  const Shape order = dense_strides(rows, {});
  const Axes axes =
      make_loop(rows, {View{{}, rows, order}, View{{}, rows, leading(strides)}}, /*leader=*/0).axes;
  if (axes.size() > 1) return tensor.contiguous_copy(tensor.sizes()).alias(sizes, dense);
  return tensor.alias(sizes, Shape{sizes[0] == 1 ? sizes[1] : axes[0].strides[1], strides.back()});
}

Tensor empty_rows(const Tensor& model, int64_t columns) {
  Shape sizes(model.sizes().begin(), model.sizes().end());
  sizes.back() = columns;
  return Tensor::empty(sizes, model.scalar_type(), model.device());
}

Tensor empty_matrix(const Tensor& model, int64_t rows, int64_t columns) {
  return Tensor::empty(Shape{rows, columns}, model.scalar_type(), model.device());
}

Tensor transposed(const Tensor& matrix) {
  const auto [_, sizes, strides] = matrix.view();
  return matrix.alias(Shape{sizes[1], sizes[0]}, Shape{strides[1], strides[0]});
}

Tensor columns_of(const Tensor& matrix, int64_t first, int64_t count) {
  const auto [_, sizes, strides] = matrix.view();
  return matrix.alias(Shape{sizes[0], count}, strides, first * strides[1]);
}

Tensor product_of(const Tensor& left, const Tensor& right) {
  Tensor result = empty_matrix(left, left.sizes()[0], right.sizes()[1]);
  aten_mm(left, right, result);
  return result;
}

Tensor padded(const Tensor& tensor, int dim, int64_t size) {
  Shape sizes(tensor.sizes().begin(), tensor.sizes().end());
  const int64_t own = std::exchange(sizes[dim], size);
  Tensor result = Tensor::empty(sizes, tensor.scalar_type(), tensor.device());
  const ShapeRef strides = result.view().strides;
  result.alias(tensor.sizes(), strides).assign(tensor.detached());
  sizes[dim] -= own;
  result.alias(sizes, strides, own * strides[dim]).fill(0);
  return result;
}

Matrix matrix_of(const Tensor& tensor) {
  const View& view = tensor.view();
  const int64_t columns = view.sizes.back();
  return {view.buffer, element_count(leading(view.sizes)), columns,
          tensor.rank() == 2 ? view.strides[0] : columns, view.strides.back()};
}

Matrix matrix_of(const OptionalTensor& tensor) { return tensor ? matrix_of(*tensor) : Matrix{}; }

Stack stack_of(const Tensor& tensor) {
  const auto [buffer, sizes, strides] = tensor.view();
  return {{buffer, sizes[1], sizes[2], strides[1], strides[2]}, sizes[0], strides[0]};
}

cuda::DeviceInfo info_of([[maybe_unused]] Device device) {
#ifdef FUSED_OPS_WITH_CUDA
  if (!device.is_cpu()) {
    const GpuScope scope(device.index);
    return cuda::device_info(device.index);
  }
#endif
  return {};
}

int hopper_multiprocessors(Device device) {
  const cuda::DeviceInfo info = info_of(device);
  return info.runs_hopper_code ? info.multiprocessors : 0;
}

bool has_few_rows(Device device, const Matrix& x, std::initializer_list<Matrix> weights) {
  return suits_few_rows(x, weights) && info_of(device).runs_ampere_code;
}

}  // namespace fused_ops
