// The kernels of cross-entropy and log-probabilities. In a loop from make_rows, an operand without
// memory may number the rows. Whatever there is one of for each row is dense, in that order, and in
// the type of the arithmetic.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"
#include "math/losses.h"

namespace fused_ops {

struct Loss {
  const int64_t* targets;
  int64_t ignore_index;
  double label_smoothing, softcap, z_loss;  // Each is 0 if it is not used.
  double temperature;                       // With one, the objective is math::LogProbs.

  template <class R, class Visitor>
  void visit_objective(int64_t classes, Visitor&& visit) const {
    const math::Classes range{ignore_index, classes};
    if (temperature > 0) return visit(math::LogProbs<R>{range, R(1 / temperature)});
    visit(math::CrossEntropy<R>{range, R(label_smoothing), R(z_loss)});
  }
};

// The first term of every row, and then the second.
template <class R>
struct Terms {
  R* data;
  int64_t rows;

  Terms(const Matrix& terms) : data(terms.data<R>()), rows(terms.columns) {}

  FUSED_OPS_INLINE void store(int64_t row, Array<R, 2> terms) const {
    data[row] = terms[0], data[rows + row] = terms[1];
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

// The gradients of the rows' terms. The second may have no data.
struct TermFactors {
  RowFactors first, second;

  template <class R>
  FUSED_OPS_INLINE math::TermGradients<R> of(int64_t row) const {
    return {first.of<R>(row), second.data ? second.of<R>(row) : 0};
  }
};

enum LossOperand { kLogits, kRowNumber, kRowResult };

// Operands: logits, row numbers. `slopes` gets the objective's for each row, unless it is null.
void loss_terms(Cpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes);
void loss_terms(Gpu, const Loop& rows, const Loss& loss, Matrix terms, char* slopes);

// Operands: logits, row numbers -> their gradient, which may take their place. It uses the loss's
// targets, which may be any numbers here, its soft cap and its temperature.
void loss_gradient(Cpu, const Loop& rows, const Loss& loss, char* slopes, TermFactors grads);
void loss_gradient(Gpu, const Loop& rows, const Loss& loss, char* slopes, TermFactors grads);

// Operands: rows, their numbers -> each times its factor, in any dtype of the same arithmetic.
void scale_rows(Cpu, const Loop& rows, RowFactors factors);
void scale_rows(Gpu, const Loop& rows, RowFactors factors);

// The terms of `x` times `weight` on Hopper, in bfloat16, without label smoothing or a soft cap.
struct FusedSoftmax {
  Matrix x, weight, bias, terms;

  // Optional, and of the first term alone. The logits' gradient is each row of `numerators`, times
  // its element of `scales`. Rows of `numerators` must own the rest of their last 16 bytes.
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
