#include "api/channels.h"
#include "kernels/channels/tiles.cuh"

namespace fused_ops {
namespace cuda {

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 3)
    add_planes_kernel(const __grid_constant__ PlaneSum sum, const __grid_constant__ TileGrid grid) {
  using R = typename Tiles::R;
  __shared__ R biases[Tiles::kSide][kMostChannelLanes];
  const Tiles tiles(grid, /*backwards=*/true);
  await_earlier_kernels();
  auto x = tiles.load(sum.x), residual = tiles.load(sum.residual);
  tiles.for_each_block_channel([&](int channel, int i, int lane) {
    R total = 0;
    for (const Planes& bias : sum.biases) {
      if (bias) total += R(ReadValue<R>{}(bias, bias.offset(0, channel)));
    }
    biases[i][lane] = total;
  });
  __syncthreads();
  tiles.orient(x, sum.x), tiles.orient(residual, sum.residual);
  const R factor = sum.factor;
#pragma unroll
  for (int i = 0; i < Tiles::kSide; ++i) {
    const R bias = biases[i][tiles.lane];
    const auto line = x[i];
    x[i].fill([&](int j) { return (line.get(j) + bias + residual[i].get(j)) * factor; });
  }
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
