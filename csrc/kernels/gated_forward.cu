#include "kernels/gated.h"
#include "kernels/map.cuh"

namespace fused_ops {
namespace cuda {

template <class Gate>
struct InterleavedForward {
  using R = typename Gate::R;
  Gate gate;

  __device__ Array<R, 1> operator()(Pair<R> x) const { return {gate.forward(x.first, x.second)}; }
};

template <class T, class Gate>
void run_forward(Gpu gpu, const Loop& loop, const Gate& gate) {
  if constexpr (sizeof(T) <= 4) {
    using Interleaved = Operands<Types<Pair<T>>, Types<T>>;
    const auto paired = pair_up(loop, 0);
    if (paired && map_if_packed<Interleaved>(gpu, *paired, InterleavedForward<Gate>{gate})) return;
  }
  map<Operands<Types<T, T>, Types<T>>>(gpu, loop, math::GateForward<Gate>{gate});
}

}  // namespace cuda

void gated_forward(Gpu gpu, const Loop& loop, const math::GateOptions& options) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    math::visit_gate<kPrecisionOf<T>>(options,
                                      [&](auto gate) { cuda::run_forward<T>(gpu, loop, gate); });
  });
}

}  // namespace fused_ops
