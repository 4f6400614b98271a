// What the operators on logits share.
#pragma once

#include "api/losses.h"
#include "ops/common/checks.h"
#include "shim/boxing.h"

namespace fused_ops {

struct LossOptions {
  int64_t ignore_index;
  double label_smoothing;
  std::optional<double> softcap;
  double z_loss;
  std::optional<double> temperature = {};  // Only log-probabilities have one.
};

// A loss's checked options and targets.
class Targets {
 public:
  // `model` has a row for each target.
  Targets(const Checks& checks, Tensor target, const char* model_name, const Tensor& model,
          const LossOptions& options);

  // On the CPU, where looking costs no wait. A GPU's kernels give NaN instead.
  void check_range(const Checks& checks, int64_t classes) const;

  ShapeRef sizes() const { return tensor_.sizes(); }

  // For the rows from `first` on.
  Loss loss(int64_t first = 0) const;

 private:
  Tensor tensor_;
  Loss loss_;
};

// Operands: `rows`, their numbers, and `result`. `rows` becomes a copy if it has too many axes.
Loop numbered_rows(Tensor& rows, const View& result = {});

// A tensor with one number, or one for each row of `model`. It is made dense if need be.
RowFactors row_factors(const Checks& checks, Tensor& factors, const Tensor& model);

// With `columns` numbers for each of `rows` rows, in the arithmetic of `model`.
Tensor empty_in_arithmetic(const Tensor& model, int64_t rows, int64_t columns);

// `terms` has the losses in its first row, and counts in its second. Gives the result, and for a
// mean the sums of both.
std::tuple<Tensor, Tensor> reduce_terms(const Tensor& terms, ShapeRef sizes, Reduction reduction);

}  // namespace fused_ops
