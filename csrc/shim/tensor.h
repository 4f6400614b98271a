// PyTorch's tensors, over its stable C interface.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/loop.h"

struct AtenTensorOpaque;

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

  static Device cpu();
  bool is_cpu() const;
  std::string name() const;
  bool operator==(const Device&) const = default;
};

struct ReleaseTensor {
  void operator()(AtenTensorOpaque* handle) const;
};

using TensorHandle = std::unique_ptr<AtenTensorOpaque, ReleaseTensor>;

class Tensor {
 public:
  // Takes ownership of the handle.
  explicit Tensor(AtenTensorOpaque* handle);

  static Tensor empty(ShapeRef sizes, ShapeRef strides, ScalarType type, Device device);
  static Tensor empty(ShapeRef sizes, ScalarType type, Device device);
  static Tensor empty_like(const Tensor& model);

  AtenTensorOpaque* handle() const { return handle_.get(); }
  AtenTensorOpaque* release() && { return handle_.release(); }

  ShapeRef sizes() const { return view_.sizes; }
  int64_t rank() const { return view_.sizes.size(); }
  int64_t numel() const { return element_count(view_.sizes); }
  DType dtype() const { return view_.buffer.dtype; }
  ScalarType scalar_type() const { return type_; }
  Device device() const { return device_; }
  bool is_contiguous() const;

  // Kernels write only through the views of tensors that came from empty().
  const View& view() const { return view_; }

  // For an output that has no elements when nobody needs it.
  View view_or_none() const { return numel() > 0 ? view_ : View{}; }

  // The tensor itself if nothing changes, else a converted copy.
  Tensor to(DType dtype, Device device) &&;
  Tensor to(DType dtype) && { return std::move(*this).to(dtype, device_); }

  // A copy, broadcast to `sizes`.
  Tensor copy(ShapeRef sizes, ShapeRef strides) const;
  Tensor contiguous_copy(ShapeRef sizes) const { return copy(sizes, dense_strides(sizes, {})); }

  // The same memory, from `offset` elements on. Autograd does not know of the connection.
  Tensor alias(ShapeRef sizes, ShapeRef strides, int64_t offset = 0) const;
  Tensor detached() const { return alias(sizes(), view_.strides); }

  void fill(double value);
  void assign(const Tensor& values);

 private:
  TensorHandle handle_;
  View view_;
  ScalarType type_;
  Device device_;
};

using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

// PyTorch's products of matrices, into `result`. Autocast does not touch them.
void aten_mm(const Tensor& left, const Tensor& right, const Tensor& result);
void aten_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& result);
// `addend` broadcasts, and may be `result` itself.
void aten_addmm(const Tensor& addend, const Tensor& left, const Tensor& right,
                const Tensor& result);

// F.linear and then the tanh GELU, which cuBLAS does in its epilogue. For the GPU alone.
Tensor aten_linear_gelu(const Tensor& x, const Tensor& transposed_weight, const Tensor& bias);

// For each group of rows, or of terms, that `ends` marks: see torch.nn.functional.grouped_mm.
Tensor aten_grouped_mm(const Tensor& left, const Tensor& right, const Tensor& ends);

void aten_div(const Tensor& dividend, const Tensor& divisor, const Tensor& result);
void aten_mul(const Tensor& first, const Tensor& second, const Tensor& result);
Tensor aten_add(const Tensor& first, const Tensor& second);

}  // namespace fused_ops
