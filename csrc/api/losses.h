// The kernels of cross-entropy. In a loop from make_rows, an operand without memory may number the
// rows. Whatever there is one of for each row is dense, in that order, and in the type of the
// arithmetic.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"
#include "math/losses.h"

namespace fused_ops {

struct Loss {
  const int64_t* targets;
  int64_t ignore_index;
  double label_smoothing, softcap, z_loss;  // Each is 0 if it is not used.

  template <class R>
  math::CrossEntropy<R> over(int64_t classes) const {
    return {ignore_index, classes, R(label_smoothing), R(z_loss)};
  }
};

// The rows' losses, and then for each a 1, or a 0 if it is ignored.
template <class R>
struct Terms {
  R* data;
  int64_t rows;

  Terms(const Matrix& terms) : data(terms.data<R>()), rows(terms.columns) {}

  FUSED_OPS_INLINE void store(int64_t row, R loss, bool counts) const {
    data[row] = loss, data[rows + row] = counts;
  }
};

// A number for each row, or with step 0 one for all.
struct RowFactors {
  char* data;
  int64_t step;

  template <class R>
  FUSED_OPS_INLINE R of(int64_t row) const {
    return reinterpret_cast<const R*>(data)[row * step];
  }
};

enum LossOperand { kLogits, kRowNumber, kRowResult };

// Operands: logits, row numbers. `slopes` gets a math::Slopes for each row, unless it is null.
void cross_entropy_terms(Cpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes);
void cross_entropy_terms(Gpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes);

// Operands: logits, row numbers -> their gradient, which may take their place. It uses the loss's
// targets, which may be any numbers here, and its soft cap.
void cross_entropy_gradient(Cpu, const Loop& rows, const Loss& loss, char* slopes, RowFactors grad);
void cross_entropy_gradient(Gpu, const Loop& rows, const Loss& loss, char* slopes, RowFactors grad);

// Operands: rows, their numbers -> each times its factor, in any dtype of the same arithmetic.
void scale_rows(Cpu, const Loop& rows, RowFactors factors);
void scale_rows(Gpu, const Loop& rows, RowFactors factors);

// The loss of `x` times `weight` on Hopper, in bfloat16, without label smoothing or a soft cap.
struct FusedSoftmax {
  Matrix x, weight, bias, terms;

  // Optional. The logits' gradient is each row of `numerators`, times its element of `scales`.
  // Rows of `numerators` must own the rest of their last 16 bytes.
  RowFactors grad;
  Matrix numerators;
  float* scales;
};

void fused_softmax(Gpu gpu, const FusedSoftmax& softmax, const Loss& loss);

// `total` holds `numerators`, transposed, times the rows of `x` that were scaled and then rounded.
// This adds what that rounding took from the largest terms, which are the targets'.
void restore_target_terms(Gpu gpu, const Matrix& total, const Matrix& numerators, const Matrix& x,
                          const float* scales, const int64_t* targets);

}  // namespace fused_ops
