// What the operators that contain a norm share with it.
#pragma once

#include <cmath>
#include <tuple>

#include "api/norms.h"
#include "core/indexer.h"
#include "ops/common/checks.h"

namespace fused_ops::ops {

inline View view_of(const OptionalTensor& tensor) { return tensor ? tensor->view() : View{}; }

// walk() gives the rows. If they have too many axes to index, the inputs become dense copies with
// the outputs' strides.
template <class Walk>
Loop indexable_rows(ShapeRef sizes, ShapeRef strides, std::initializer_list<Tensor*> inputs,
                    const Walk& walk) {
  const Loop rows = walk();
  if (rows.axes.size() <= 1 + kMaxIndexedAxes) return rows;
  for (Tensor* input : inputs) {
    if (input) *input = input->copy(sizes, strides);
  }
  return walk();
}

inline void check_norm_options(const Checks& checks, double eps, double offset = 0) {
  if (!(eps >= 0 && std::isfinite(eps))) {
    checks.fail("eps must be finite and not negative, but got ", eps);
  }
  if (!std::isfinite(offset)) checks.fail("offset must be finite, but got ", offset);
}

inline void check_parameter(const Checks& checks, const char* name, const OptionalTensor& vector,
                            int64_t size, Device device) {
  if (!vector) return;
  checks.floating(name, *vector);
  checks.same_device(name, *vector, "x", device);
  checks.shape(name, *vector, Shape{size});
}

// The checked weight and bias, as the kernels take them.
class NormParameters {
 public:
  // `sizes` and `device` are the input's. `widest` holds the values of all other tensors.
  NormParameters(const Checks& checks, ShapeRef sizes, Device device, DType widest, bool is_centred,
                 OptionalTensor weight, OptionalTensor bias, double eps, double offset)
      : vectors_{std::move(weight), std::move(bias)}, arithmetic_(arithmetic_type(widest)) {
    check_norm_options(checks, eps, offset);
    for (int k = 0; k < 2; ++k) {
      if (!vectors_[k]) continue;
      check_parameter(checks, k == 0 ? "weight" : "bias", vectors_[k], sizes.back(), device);
      dtypes_[k] = vectors_[k]->dtype();
    }
    const auto is_alike = [&](int k) { return !vectors_[k] || dtypes_[k] == widest; };
    const DType dtype = is_alike(0) && is_alike(1) ? widest : arithmetic_;
    norm_ = {is_centred, eps, vectors_[0] ? offset : 0, dense(vectors_[0], dtype),
             dense(vectors_[1], dtype)};
  }

  const Norm& norm() const { return norm_; }

  // Prepares the parameters for a result in the type of the arithmetic.
  void widen() {
    norm_.weight = dense(vectors_[0], arithmetic_);
    norm_.bias = dense(vectors_[1], arithmetic_);
  }

  DType readable(DType dtype) const { return readable_type(dtype, arithmetic_); }
  Tensor converted(Tensor tensor) const { return std::move(tensor).to(readable(tensor.dtype())); }

  // For the weight (0) or the bias (1).
  Tensor empty_gradient(int k, bool needed, const Tensor& x) const {
    const Shape sizes{needed && vectors_[k] ? x.sizes().back() : 0};
    return Tensor::empty(sizes, ScalarType::of(readable(dtypes_[k])), x.device());
  }

  Tensor finish_gradient(int k, Tensor gradient) const {
    return std::move(gradient).to(dtypes_[k]);
  }

 private:
  static Buffer dense(OptionalTensor& vector, DType dtype) {
    if (!vector) return {};
    vector = std::move(*vector).to(dtype);
    const View& view = vector->view();
    if (view.strides[0] != 1 || reinterpret_cast<uintptr_t>(view.buffer.data) % 16) {
      vector = vector->contiguous_copy(view.sizes);
    }
    return vector->view().buffer;
  }

  OptionalTensor vectors_[2];
  DType dtypes_[2] = {DType::kFloat32, DType::kFloat32};
  DType arithmetic_;
  Norm norm_;
};

// The norm of x, in that dtype.
Tensor normalize(const NormParameters& parameters, Tensor x, DType dtype);

// Returns the gradients of the norm's input, the weight and the bias. One that is not needed has no
// elements.
std::tuple<Tensor, Tensor, Tensor> norm_gradients(Tensor grad, OptionalTensor sum_grad, Tensor x,
                                                  OptionalTensor weight, OptionalTensor bias,
                                                  double eps, double offset, bool is_centred,
                                                  bool needs_x, bool needs_weight, bool needs_bias);

}  // namespace fused_ops::ops
