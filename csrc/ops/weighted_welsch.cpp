// welsch_loss with a weight, or with a tensor for beta.
#include <cmath>

#include "api/partials.h"
#include "api/welsch.h"
#include "core/indexer.h"
#include "ops/common/welsch_options.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

// The checked tensors, in the dtypes that the kernels take.
class WeightedTerms {
 public:
  WeightedTerms(const Checks& checks, Tensor input, Tensor target, double beta,
                OptionalTensor betas, OptionalTensor factors)
      : both(combine(checks, "input", input, "target", target)),
        wide(arithmetic_type(both.exact)),
        input_(std::move(input).to(both.exact, both.device)),
        target_(std::move(target).to(both.exact, both.device)),
        beta_(beta),
        betas_(converted(checks, "beta", std::move(betas))),
        factors_(converted(checks, "weight", std::move(factors))) {}

  Tensor each(math::WelschTerm term, DType dtype) const {
    Tensor result = both.empty(same_or_wider(both.exact, dtype));
    if (result.numel() > 0) {
      const Loop loop = walk(result, /*leader=*/4);
      on_device(both.device,
                [&](auto backend) { weighted_welsch_terms(backend, loop, term, beta_); });
    }
    return std::move(result).to(dtype);
  }

  Tensor sum(math::WelschTerm term, double scale = 1) const {
    Tensor result = scalar();
    if (element_count(both.sizes) == 0) {
      result.fill(0 * scale);
      return result;
    }
    const Loop loop = walk(result, /*leader=*/is_broadcast(input_.view(), both.sizes));
    on_device(both.device, [&](auto backend) {
      if (loop.axes.size() <= kMaxIndexedAxes) {
        return weighted_welsch_sum(backend, loop, term, beta_, scale);
      }
      add_up(backend, each(term, wide), result, scale);
    });
    return result;
  }

  Tensor mean() const {
    const double count = element_count(both.sizes);
    if (!factors_) return sum(math::WelschTerm::kLoss, 1 / count);
    Tensor total = sum(math::WelschTerm::kLoss);
    if (count == 0) return total;
    Tensor weight = scalar(), result = scalar();
    on_device(both.device, [&](auto backend) {
      add_up(backend, *factors_, weight, count / factors_->numel());
      weighted_mean(backend, make_loop({}, {total.view(), weight.view(), result.view()}, 0));
    });
    return result;
  }

  const Combined both;
  const DType wide;

 private:
  OptionalTensor converted(const Checks& checks, const char* name, OptionalTensor tensor) const {
    if (!tensor) return {};
    checks.floating(name, *tensor);
    if (tensor->rank() > 0) checks.same_device(name, *tensor, "input", both.device);
    checks.broadcasts_to(name, *tensor, both.sizes);
    return std::move(*tensor).to(wide, both.device);
  }

  Tensor scalar() const { return Tensor::empty({}, {}, ScalarType::of(wide), both.device); }

  Loop walk(const Tensor& result, int leader) const {
    const auto view = [](const OptionalTensor& tensor) { return tensor ? tensor->view() : View{}; };
    return make_loop(both.sizes,
                     {input_.view(), target_.view(), view(betas_), view(factors_), result.view()},
                     leader);
  }

  static void add_up(auto backend, const Tensor& terms, const Tensor& result, double scale) {
    add_partials(backend, make_loop(terms.sizes(), {terms.view(), result.view()}, 0), scale);
  }

  Tensor input_, target_;
  double beta_;
  OptionalTensor betas_, factors_;
};

// A beta is a number times a tensor, and has one of them.
std::pair<double, OptionalTensor> parts_of(double beta) { return {beta, std::nullopt}; }
std::pair<double, OptionalTensor> parts_of(Tensor beta) { return {1, std::move(beta)}; }

// Under autocast, the result is widened to at least float32.
template <class Beta, bool kIsWidened>
Tensor welsch_loss(Tensor input, Tensor target, Beta beta, Text reduction, OptionalTensor weight) {
  const Checks checks("welsch_loss");
  auto [number, tensor] = parts_of(std::move(beta));
  const Reduction kind = check_welsch_options(checks, number, reduction);
  const WeightedTerms terms(checks, std::move(input), std::move(target), number, std::move(tensor),
                            std::move(weight));
  const DType dtype = kIsWidened ? arithmetic_type(terms.both.promoted) : terms.both.promoted;
  if (kind == Reduction::kNone) return terms.each(math::WelschTerm::kLoss, dtype);
  return (kind == Reduction::kMean ? terms.mean() : terms.sum(math::WelschTerm::kLoss)).to(dtype);
}

// `factors` times each element's derivative. That in the input has the inputs' common dtype. That
// in beta is widened, and already summed if `betas` is one number.
Tensor welsch_loss_gradient(Tensor factors, Tensor input, Tensor target, double beta,
                            OptionalTensor betas, bool of_beta) {
  const bool is_summed = betas && betas->numel() == 1;
  const WeightedTerms terms(Checks("_welsch_loss_gradient"), std::move(input), std::move(target),
                            beta, std::move(betas), std::move(factors));
  if (!of_beta) return terms.each(math::WelschTerm::kInputGradient, terms.both.exact);
  return is_summed ? terms.sum(math::WelschTerm::kBetaGradient)
                   : terms.each(math::WelschTerm::kBetaGradient, terms.wide);
}

constexpr Binding kBindings[] = {
    {R"(welsch_loss.tensor_beta(Tensor input, Tensor target, Tensor beta, str reduction="mean",
                                Tensor? weight=None) -> Tensor)",
     boxed<welsch_loss<Tensor, false>>},
    {R"(welsch_loss.weighted(Tensor input, Tensor target, float beta=1.0, str reduction="mean",
                             Tensor? weight=None) -> Tensor)",
     boxed<welsch_loss<double, false>>},
    {"_welsch_loss_widened.tensor_beta(Tensor input, Tensor target, Tensor beta, str reduction, "
     "Tensor? weight) -> Tensor",
     boxed<welsch_loss<Tensor, true>>},
    {"_welsch_loss_widened.weighted(Tensor input, Tensor target, float beta, str reduction, "
     "Tensor? weight) -> Tensor",
     boxed<welsch_loss<double, true>>},
    {"_welsch_loss_gradient(Tensor factors, Tensor input, Tensor target, float beta, Tensor? "
     "betas, bool of_beta) -> Tensor",
     boxed<welsch_loss_gradient>},
};

}  // namespace

extern constinit const Family kWeightedWelsch = kBindings;

}  // namespace fused_ops::ops
