#include "api/channels.h"
#include "kernels/channels/tiles.cuh"

namespace fused_ops {
namespace cuda {

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 3)
    add_planes_kernel(const __grid_constant__ PlaneSum sum, const __grid_constant__ TileGrid grid) {
  using R = typename Tiles::R;
  using Line = typename Tiles::Line;
  __shared__ Array<R, 3> terms[Tiles::kSide][kMostChannelLanes];
  const Tiles tiles(grid, /*backwards=*/true);
  await_earlier_kernels();
  auto x = tiles.load(sum.x), residual = tiles.load(sum.residual);
  tiles.for_each_block_channel([&](int channel, int i, int lane) {
    terms[i][lane] = sum.terms<R>(channel, ReadValue<R>{});
  });
  __syncthreads();
  tiles.orient(x, sum.x), tiles.orient(residual, sum.residual);
  const R factor = sum.factor;
  math::visit_optional_activation(sum.activation, [&]<class Activation>(Activation) {
    const auto add = [&](int i, Line& line, const Line& residual) {
      const Array<R, 3> own = terms[i][tiles.lane];
      line.fill([&, x = line](int j) {
        const R total = ((x.get(j) - own[0]) * own[1] + own[2] + residual.get(j)) * factor;
        return Activation::template value<Tiles::kPrecision>(total);
      });
    };
    Tiles::for_each_line(add, x, residual);
  });
  tiles.store(x, sum.result);
}

}  // namespace cuda

void add_planes(Gpu gpu, const PlaneSum& sum) {
  using namespace cuda;
  const auto tensors = {sum.x, sum.residual, sum.result};
  visit_tiles(sum.sizes, tensors, [&]<class Tiles>() {
    const TileGrid grid(gpu, sum.sizes, Tiles::kSide, tensors);
    launch(gpu, add_planes_kernel<Tiles>, grid.grid(), sum, grid);
  });
}

}  // namespace fused_ops
