// Everything that the operators need from PyTorch, over its stable C interface. Only this header,
// its .cpp and boxing.h know that interface.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/backend.h"
#include "core/loop.h"

struct AtenTensorOpaque;
struct DeviceGuardOpaque;

namespace fused_ops {

// Any of PyTorch's dtypes.
struct ScalarType {
  int32_t code;

  static ScalarType of(DType dtype);
  DType dtype() const;
  std::string name() const;
  bool operator==(const ScalarType&) const = default;
};

struct Device {
  int32_t type;
  int32_t index;

  bool is_cpu() const;
  std::string name() const;
  bool operator==(const Device&) const = default;
};

class Tensor {
 public:
  // Takes ownership of the handle.
  explicit Tensor(AtenTensorOpaque* handle);

  static Tensor empty(ShapeRef sizes, ShapeRef strides, ScalarType type, Device device);
  static Tensor empty(ShapeRef sizes, ScalarType type, Device device);
  static Tensor empty_like(const Tensor& model);

  AtenTensorOpaque* release() && { return handle_.release(); }

  ShapeRef sizes() const { return view_.sizes; }
  int64_t rank() const { return view_.sizes.size(); }
  int64_t numel() const { return element_count(view_.sizes); }
  DType dtype() const { return view_.buffer.dtype; }
  ScalarType scalar_type() const { return type_; }
  Device device() const { return device_; }

  // Kernels write only through the views of tensors that came from empty().
  const View& view() const { return view_; }

  // For an output that has no elements when nobody needs it.
  View view_or_none() const { return numel() > 0 ? view_ : View{}; }

  // The tensor itself if nothing changes, else a converted copy.
  Tensor to(DType dtype, Device device) &&;
  Tensor to(DType dtype) && { return std::move(*this).to(dtype, device_); }

  // A contiguous copy, broadcast to `sizes`.
  Tensor contiguous_copy(ShapeRef sizes) const;

  // The same memory, from the same first element. Autograd does not know of the connection.
  Tensor alias(ShapeRef sizes, ShapeRef strides) const;

  void fill(double value);

 private:
  struct Release {
    void operator()(AtenTensorOpaque* handle) const;
  };

  std::unique_ptr<AtenTensorOpaque, Release> handle_;
  View view_;
  ScalarType type_;
  Device device_;
};

using OptionalTensor = std::optional<Tensor>;

// F.linear of a matrix, into `result`. Autocast does not touch it.
void aten_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& result);

// Makes a GPU current while it lives.
class GpuScope {
 public:
  explicit GpuScope(int device);
  ~GpuScope();
  GpuScope(const GpuScope&) = delete;

  Gpu gpu() const;

 private:
  int device_;
  DeviceGuardOpaque* guard_ = nullptr;
};

// Calls run(Cpu) or run(Gpu), the latter with PyTorch's current stream.
template <class Run>
void on_device([[maybe_unused]] Device device, Run&& run) {
#ifdef FUSED_OPS_WITH_CUDA
  if (!device.is_cpu()) return run(GpuScope(device.index).gpu());
#endif
  run(Cpu{});
}

}  // namespace fused_ops
