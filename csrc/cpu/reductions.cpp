#include "api/reductions.h"

#include "cpu/common/sum.h"
#include "cpu/common/tabled_gelu.h"
#include "math/unary.h"

namespace fused_ops {
namespace {

template <Precision P>
struct GeluWithTable : math::Activate<math::Gelu, P> {};

// cpu::sum finds this overload, which leaves to the functor only what the table cannot do.
template <Precision P>
void apply(GeluWithTable<P>, Array<const float*, 1> x, Array<float*, 1> terms, int count) {
  const int done = cpu::tabled_gelu(P, x[0], terms[0], count);
  if (done >= count) return;
  x[0] += done;
  terms[0] += done;
  cpu::apply(math::Activate<math::Gelu, P>{}, x, terms, count - done);
}

}  // namespace

void gelu_sum_forward(Cpu, const Loop& loop, int gelu) {
  visit_float(loop.operands[1].dtype, [&]<class Sum>() {
    visit_type(math::Gelus{}, gelu, [&]<class Gelu>() {
      constexpr Precision P = kPrecisionOf<Sum>;
      constexpr bool kTabled = std::is_same_v<Gelu, math::Gelu> && P != Precision::k64;
      cpu::sum<1, 0>(loop, std::conditional_t<kTabled, GeluWithTable<P>, math::Activate<Gelu, P>>{},
                     1);
    });
  });
}

void gelu_sum_backward(Cpu, const Loop& loop, int gelu) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    visit_type(math::Gelus{}, gelu, [&]<class Gelu>() {
      cpu::map<2, 1>(loop, math::ActivationGradient<Gelu, kPrecisionOf<T>>{});
    });
  });
}

}  // namespace fused_ops
