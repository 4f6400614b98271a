// Argument checks. The Python package raises the same errors for fake tensors.
#pragma once

#include <sstream>
#include <string_view>
#include <tuple>

#include "shim/tensor.h"

namespace fused_ops {

// A shape as Python prints a list.
std::string describe(ShapeRef sizes);

enum class Reduction { kNone, kMean, kSum };

// Knows the operator's name, for its messages.
class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  // PyTorch turns invalid_argument into ValueError, and out_of_range into IndexError.
  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message.imbue(std::locale::classic());
    ((message << "fused_ops." << op_ << ": ") << ... << parts);
    throw Error(message.str());
  }

  // The position of `value` among `choices`.
  int choice(const char* name, std::string_view value, std::span<const char* const> choices) const;

  // 0 for the exact GELU, 1 for the tanh one.
  int approximation(std::string_view approximate) const;

  Reduction reduction(std::string_view reduction) const;

  // `index` counted from the start of `count` things.
  int64_t index(const char* name, int64_t index, int64_t count) const;

  void floating(const char* name, const Tensor& tensor) const;
  void floating(const char* name, ScalarType type) const;
  void integer(const char* name, const Tensor& tensor) const;
  void has_dimensions(const char* name, const Tensor& tensor) const;
  void shape(std::string_view name, const Tensor& tensor, ShapeRef sizes) const;
  void broadcasts_to(const char* name, const Tensor& tensor, ShapeRef sizes) const;

  // For a tensor whose rows a kernel takes whole.
  void rows(const char* name, const Tensor& tensor) const;

  void same_device(const char* name, const Tensor& tensor, const char* model_name,
                   Device device) const;

  // It has the dtype and the device of `x`.
  void like_x(const std::string& name, const Tensor& tensor, const Tensor& x) const;

  // For the backward operators: `grad` belongs to a result with these sizes on this device.
  void gradient(const Tensor& grad, ShapeRef sizes, Device device) const;

 private:
  const char* op_;
};

using Gradients = std::tuple<Tensor, Tensor>;  // A gradient that is not needed has no elements.

// What two floating-point tensors broadcast and promote to.
struct Combined {
  Shape sizes;
  Shape strides;
  Device device;
  DType exact;     // Holds the values of both.
  DType promoted;  // PyTorch's result type, in which a 0-dim tensor has no say.

  Tensor empty(DType dtype) const {
    return Tensor::empty(sizes, strides, ScalarType::of(dtype), device);
  }

  Tensor gradient(DType dtype, bool needed) const {
    return needed ? empty(dtype) : Tensor::empty(Shape{0}, ScalarType::of(dtype), device);
  }
};

Combined combine(const Checks& checks, const char* first_name, const Tensor& first,
                 const char* second_name, const Tensor& second);

}  // namespace fused_ops
