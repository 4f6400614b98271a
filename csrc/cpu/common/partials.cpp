#include "api/partials.h"

#include "cpu/common/sum.h"
#include "math/unary.h"

namespace fused_ops {

void add_partials(Cpu, const Loop& loop, double scale) {
  cpu::sum<1, 0>(loop, math::Identity<double>{}, scale);
}

}  // namespace fused_ops
