// linear_cross_entropy and linear_log_probs, a chunk of rows at a time. Python multiplies each
// chunk's gradient, since the stable interface has no product that adds 16-bit factors into
// float32.
#include "core/linear_plan.h"
#include "core/loss_plan.h"
#include "core/row_plan.h"
#include "ops/common/losses.h"
#include "ops/common/projections.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// A chunk's terms, and if asked for, the gradient of its logits. With `scales`, each row of that
// is still to be multiplied by its own.
struct Chunk {
  Tensor terms, gradient, scales;
};

// The checked arguments.
class Head {
 public:
  Head(const Checks& checks, const Tensor& x, Tensor weight, Tensor target, OptionalTensor bias,
       const LossOptions& options, bool has_second_gradient = false)
      : weight_(std::move(weight)),
        bias_(std::move(bias)),
        classes_(Layer{"", weight_, bias_}.check(checks, x, x.sizes().back())),
        targets_(checks, std::move(target), "x", x, options),
        x_(as_rows(x)) {
    if (classes_ < 1 || classes_ > kWidestRow) {
      checks.fail("weight must have from 1 to ", kWidestRow, " rows, but got ", classes_);
    }
    const bool is_plain = options.label_smoothing == 0 && !options.softcap && !has_second_gradient;
    plan_ = plan_loss(matrix_of(x_), matrix_of(weight_), matrix_of(bias_), x.device().is_cpu(),
                      is_plain && hopper_multiprocessors(x.device()) > 0);
    if (!plan_.is_fused && plan_.row_stride != classes_) {  // cuBLAS is slow at other sizes.
      weight_ = padded(weight_, 0, plan_.row_stride);
      if (bias_) bias_ = padded(*bias_, 0, plan_.row_stride);
    }
  }

  const Targets& targets() const { return targets_; }
  int64_t classes() const { return classes_; }
  int64_t rows() const { return x_.sizes()[0]; }

  // Of all rows, in a matrix of two rows.
  Tensor terms() const {
    Tensor all = empty_in_arithmetic(x_, 2, rows());
    for (int64_t first = 0; first < rows();) {
      const Tensor own = chunk_from(first, /*grad=*/nullptr).terms;
      all.alias(own.sizes(), all.view().strides, first).assign(own);
      first += own.sizes()[1];
    }
    return all;
  }

  // `grad` is that of all rows' terms, or null.
  Chunk chunk_from(int64_t first, const TermFactors* grad) const {
    const int64_t count = std::min(plan_.rows, rows() - first);
    const ShapeRef strides = x_.view().strides;
    const Tensor x = x_.alias(Shape{count, x_.sizes()[1]}, strides, first * strides[0]);
    // Padded rows stay aligned, whatever the number of classes.
    const Shape sizes{grad || !plan_.is_fused ? count : 0, classes_}, steps{plan_.row_stride, 1};
    Chunk chunk{
        empty_in_arithmetic(x, 2, count),
        Tensor::empty(Shape{sizes[0], steps[0]}, x.scalar_type(), x.device()).alias(sizes, steps),
        empty_in_arithmetic(x, grad && plan_.is_fused ? count : 0, 1)};
    TermFactors own = grad ? *grad : TermFactors{};
    for (RowFactors* each : {&own.first, &own.second}) {
      each->data += first * each->step * chunk.terms.view().buffer.element_size;
    }
    const Loss loss = targets_.loss(first);
    plan_.is_fused ? in_epilogue(x, loss, own.first, chunk) : in_passes(x, loss, own, chunk);
    return chunk;
  }

 private:
  void in_epilogue(const Tensor& x, const Loss& loss, RowFactors grad, Chunk& chunk) const {
    on_gpu(x.device(), [&](auto gpu) {
      fused_softmax(
          gpu,
          {matrix_of(x), matrix_of(weight_), matrix_of(bias_), matrix_of(chunk.terms), grad,
           grad.data ? matrix_of(chunk.gradient) : Matrix{}, matrix_of(chunk.scales).data<float>()},
          loss);
    });
  }

  // The gradient takes the place of the logits.
  void in_passes(const Tensor& x, const Loss& loss, TermFactors grad, Chunk& chunk) const {
    Tensor& logits = chunk.gradient;
    aten_linear(x, weight_, bias_,
                logits.alias(Shape{x.sizes()[0], plan_.row_stride}, logits.view().strides));
    const Tensor slopes = empty_in_arithmetic(x, grad.first.data ? x.sizes()[0] : 0, 4);
    char* const slope_data = slopes.view_or_none().buffer.data;
    const Loop rows = numbered_rows(logits, logits.view());
    on_device(x.device(), [&](auto backend) {
      loss_terms(backend, rows, loss, matrix_of(chunk.terms), slope_data);
      if (grad.first.data) loss_gradient(backend, rows, loss, slope_data, grad);
    });
  }

  Tensor weight_;
  OptionalTensor bias_;
  int64_t classes_;
  Targets targets_;
  Tensor x_;
  LossPlan plan_;
};

Tensor linear_cross_entropy(Tensor x, Tensor weight, Tensor target, OptionalTensor bias,
                            int64_t ignore_index, Text reduction_name, double label_smoothing,
                            std::optional<double> softcap, double z_loss) {
  const Checks checks("linear_cross_entropy");
  checks.rows("x", x);
  const Reduction reduction = checks.reduction(reduction_name);
  const Head head(checks, x, std::move(weight), std::move(target), std::move(bias),
                  {ignore_index, label_smoothing, softcap, z_loss});
  head.targets().check_range(checks, head.classes());
  return std::get<0>(reduce_terms(head.terms(), head.targets().sizes(), reduction));
}

std::tuple<Tensor, Tensor> linear_log_probs(Tensor x, Tensor weight, Tensor target,
                                            OptionalTensor bias, int64_t ignore_index,
                                            double temperature, std::optional<double> softcap) {
  const Checks checks("linear_log_probs");
  checks.rows("x", x);
  const Head head(checks, x, std::move(weight), std::move(target), std::move(bias),
                  {ignore_index, 0, softcap, 0, temperature});
  head.targets().check_range(checks, head.classes());
  const Tensor terms = head.terms();
  const ShapeRef sizes = head.targets().sizes();
  const auto term = [&](int64_t which) {
    return terms.alias(sizes, dense_strides(sizes, {}), which * head.rows()).contiguous_copy(sizes);
  };
  return {term(0), term(1)};
}

// The chunk that starts at row `first`. With a temperature, it is that of linear_log_probs.
std::tuple<Tensor, Tensor, Tensor> chunk(int64_t first, Tensor grad, OptionalTensor entropy_grad,
                                         Tensor x, Tensor weight, Tensor target,
                                         OptionalTensor bias, int64_t ignore_index,
                                         double label_smoothing, std::optional<double> softcap,
                                         double z_loss, std::optional<double> temperature) {
  const Checks checks(temperature ? "linear_log_probs" : "linear_cross_entropy");
  checks.rows("x", x);
  const Head head(checks, x, std::move(weight), std::move(target), std::move(bias),
                  {ignore_index, label_smoothing, softcap, z_loss, temperature},
                  bool(entropy_grad));
  if (first == 0) head.targets().check_range(checks, head.classes());
  const TermFactors factors{row_factors(checks, grad, x),
                            entropy_grad ? row_factors(checks, *entropy_grad, x) : RowFactors{}};
  Chunk found = head.chunk_from(checks.index("first", first, head.rows()), &factors);
  return {std::move(found.terms), std::move(found.gradient), std::move(found.scales)};
}

std::tuple<Tensor, Tensor> reduce(Tensor terms, Text reduction) {
  const Checks checks("_reduce_loss_terms");
  checks.has_dimensions("terms", terms);
  const Shape sizes{2, terms.sizes().back()};
  checks.gradient(terms, sizes, terms.device());
  if (is_half(terms.dtype()) || !terms.is_contiguous()) {
    checks.fail("terms must be contiguous, and float32 or float64");
  }
  return reduce_terms(terms, Shape{sizes[1]}, checks.reduction(reduction));
}

Tensor restore(Tensor total, Tensor numerators, Tensor scales, Tensor x, Tensor target) {
  const Checks checks("_restore_target_terms");
  const auto is = [&](const Tensor& tensor, DType dtype, const Shape& sizes) {
    return tensor.dtype() == dtype && tensor.device() == x.device() &&
           std::ranges::equal(tensor.sizes(), sizes);
  };
  const int64_t rows = target.numel(), classes = total.rank() == 2 ? total.sizes()[0] : 0;
  const int64_t features = classes ? total.sizes()[1] : 0;
  if (!(is(total, DType::kFloat32, {classes, features}) && total.is_contiguous() &&
        is(numerators, DType::kBFloat16, {rows, classes}) && numerators.view().strides[1] == 1 &&
        is(scales, DType::kFloat32, {rows, 1}) && scales.is_contiguous() &&
        is(target, DType::kInt64, {rows}) && target.is_contiguous() &&
        is(x, DType::kBFloat16, {rows, features}) && suits_tma(matrix_of(as_rows(x))) &&
        matrix_of(total).packs_into(4) && hopper_multiprocessors(x.device()) > 0)) {
    checks.fail("these are not the tensors of a fused chunk");
  }
  on_gpu(x.device(), [&](auto gpu) {
    restore_target_terms(gpu, matrix_of(total), matrix_of(numerators), matrix_of(as_rows(x)),
                         matrix_of(scales).data<float>(), matrix_of(target).data<int64_t>());
  });
  return total;
}

constexpr Binding kBindings[] = {
    {"linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, "
     "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0.0, "
     "float? softcap=None, float z_loss=0.0) -> Tensor",
     boxed<linear_cross_entropy>},
    {"linear_log_probs(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, "
     "int ignore_index=-100, float temperature=1.0, float? softcap=None) -> (Tensor, Tensor)",
     boxed<linear_log_probs>},
    {"_head_chunk(int first, Tensor grad, Tensor? entropy_grad, Tensor x, Tensor weight, "
     "Tensor target, Tensor? bias, int ignore_index, float label_smoothing, float? softcap, "
     "float z_loss, float? temperature) -> (Tensor, Tensor, Tensor)",
     boxed<chunk>},
    {"_reduce_loss_terms(Tensor terms, str reduction) -> (Tensor, Tensor)", boxed<reduce>},
    {"_restore_target_terms(Tensor(a!) total, Tensor numerators, Tensor scales, Tensor x, "
     "Tensor target) -> Tensor(a!)",
     boxed<restore>},
};

}  // namespace

extern constinit const Family kLinearLosses = kBindings;

}  // namespace fused_ops::ops
