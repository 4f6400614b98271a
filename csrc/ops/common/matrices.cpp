#include "ops/common/matrices.h"

#include "api/runtime.h"
#include "core/linear_plan.h"
#include "shim/device.h"

namespace fused_ops {
namespace {

ShapeRef leading(ShapeRef values) { return values.first(values.size() - 1); }

cuda::DeviceInfo info_of([[maybe_unused]] Device device) {
#ifdef FUSED_OPS_WITH_CUDA
  if (!device.is_cpu()) {
    const GpuScope scope(device.index);
    return cuda::device_info(device.index);
  }
#endif
  return {};
}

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

Matrix matrix_of(const Tensor& tensor) {
  const View& view = tensor.view();
  const int64_t columns = view.sizes.back();
  return {view.buffer, element_count(leading(view.sizes)), columns,
          tensor.rank() == 2 ? view.strides[0] : columns, view.strides.back()};
}

Matrix matrix_of(const OptionalTensor& tensor) { return tensor ? matrix_of(*tensor) : Matrix{}; }

GateAndValue split_rows(const Matrix& packed, GatePart part) {
  const int64_t half = packed.rows / 2;
  if (part == GatePart::kEven)
    return {packed.slice_rows(0, half, 2), packed.slice_rows(1, half, 2)};
  const Matrix first = packed.slice_rows(0, half), second = packed.slice_rows(half, half);
  return part == GatePart::kFirst ? GateAndValue{first, second} : GateAndValue{second, first};
}

GateAndValue split_columns(const Matrix& packed, GatePart part) {
  const GateAndValue halves = split_rows(packed.transposed(), part);
  return {halves.gate.transposed(), halves.value.transposed()};
}

int hopper_multiprocessors(Device device) {
  const cuda::DeviceInfo info = info_of(device);
  return info.runs_hopper_code ? info.multiprocessors : 0;
}

bool has_few_rows(Device device, const Matrix& x, std::initializer_list<Matrix> weights) {
  return suits_few_rows(x, weights) && info_of(device).runs_ampere_code;
}

}  // namespace fused_ops
