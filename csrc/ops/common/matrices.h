// Tensors as matrices, for the linear operators.
#pragma once

#include "api/runtime.h"
#include "core/matrix.h"
#include "ops/common/gate_options.h"

namespace fused_ops {

// A 2-D tensor with all but the last dimension as rows: a view where the strides allow, else a
// copy.
Tensor as_rows(const Tensor& tensor);

// A contiguous tensor with the rows of `model`, and `columns` in the last dimension.
Tensor empty_rows(const Tensor& model, int64_t columns);

// A matrix with the dtype and the device of `model`.
Tensor empty_matrix(const Tensor& model, int64_t rows, int64_t columns);

// Views, of which autograd does not know.
Tensor transposed(const Tensor& matrix);
Tensor columns_of(const Tensor& matrix, int64_t first, int64_t count);

Tensor product_of(const Tensor& left, const Tensor& right);

// A contiguous copy with zeros at the end of `dim`, up to `size`.
Tensor padded(const Tensor& tensor, int dim, int64_t size);

// The tensor must be contiguous if it has more than two dimensions. A vector is one row.
Matrix matrix_of(const Tensor& tensor);
Matrix matrix_of(const OptionalTensor& tensor);

// The tensor must have three dimensions.
Stack stack_of(const Tensor& tensor);

// All false for the CPU.
cuda::DeviceInfo info_of(Device device);

// What core/linear_plan.h needs to know about a device.
int hopper_multiprocessors(Device device);

// Whether the kernel for few rows multiplies these, on this device.
bool has_few_rows(Device device, const Matrix& x, std::initializer_list<Matrix> weights);

}  // namespace fused_ops
