#include "api/gated.h"
#include "kernels/common/map.cuh"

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

template <class Gate>
struct InterleavedBackward {
  using R = typename Gate::R;
  Gate gate;

  __device__ Array<Pair<R>, 1> operator()(Pair<R> x, R grad) const {
    const Array<R, 2> grads = gate.backward(x.first, x.second, grad);
    return {Pair<R>{grads[0], grads[1]}};
  }
};

template <class T, class Gate>
void run_backward(Gpu gpu, const Loop& loop, const Gate& gate) {
  if constexpr (sizeof(T) <= 4) {
    using Interleaved = Operands<Types<Pair<T>, T>, Types<Pair<T>>>;
    auto paired = pair_up(loop, 3);
    if (paired) paired = pair_up(*paired, 0);
    if (paired && map_if_packed<Interleaved>(gpu, *paired, InterleavedBackward<Gate>{gate})) return;
  }
  map<Operands<Types<T, T, T>, Types<T, T>>>(gpu, loop, math::GateBackward<Gate>{gate});
}

}  // namespace cuda

void gated_forward(Gpu gpu, const Loop& loop, const math::GateOptions& options) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    math::visit_gate<kPrecisionOf<T>>(options,
                                      [&](auto gate) { cuda::run_forward<T>(gpu, loop, gate); });
  });
}

void gated_backward(Gpu gpu, const Loop& loop, const math::GateOptions& options) {
  visit_float(loop.operands[0].dtype, [&]<class T>() {
    math::visit_gate<kPrecisionOf<T>>(options,
                                      [&](auto gate) { cuda::run_backward<T>(gpu, loop, gate); });
  });
}

}  // namespace fused_ops
