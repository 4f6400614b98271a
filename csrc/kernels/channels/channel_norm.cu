// A norm across the channels of each position. Neighbouring lanes share the channels of a position,
// so shuffles finish its sums. Only the first pass over a block's values misses the caches.
#include "api/channels.h"
#include "kernels/channels/tiles.cuh"

namespace fused_ops {
namespace cuda {

// For each of the tile's positions j, the sum of term(value, j) over all channels.
template <class Tiles, class Term>
__device__ __forceinline__ auto sum_across_channels(Tiles& tiles, const TileGrid& grid,
                                                    const Planes& x, Term term) {
  Array<typename Tiles::R, Tiles::kSide> sums{};
  tiles.for_each_channel_range([&] {
    auto tile = tiles.load(x);
    tiles.orient(tile, x);
#pragma unroll
    for (int j = 0; j < Tiles::kSide; ++j) {
      typename Tiles::R of_tile = 0;
#pragma unroll
      for (int i = 0; i < Tiles::kSide; ++i) {
        if (i < tiles.channels()) of_tile += term(tile[i].get(j), j);
      }
      sums[j] += of_tile;
    }
  });
  FUSED_OPS_NO_UNROLL
  for (int bit = 1; bit < grid.channel_lanes; bit *= 2) {
#pragma unroll
    for (int j = 0; j < Tiles::kSide; ++j) sums[j] += __shfl_xor_sync(~0u, sums[j], bit);
  }
  return sums;
}

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 4)
    channel_norm_kernel(const __grid_constant__ ChannelNorm norm,
                        const __grid_constant__ TileGrid grid) {
  using R = typename Tiles::R;
  __shared__ Array<R, 2> parameters[Tiles::kSide][kMostChannelLanes];
  Tiles tiles(grid);
  await_earlier_kernels();
  Array<R, Tiles::kSide> means{};
  if (norm.is_centred) {
    means = sum_across_channels(tiles, grid, norm.x, [](R x, int) { return x; });
#pragma unroll
    for (int j = 0; j < Tiles::kSide; ++j) means[j] /= R(norm.sizes.channels);
  }
  auto scales = sum_across_channels(tiles, grid, norm.x,
                                    [&](R x, int j) { return (x - means[j]) * (x - means[j]); });
#pragma unroll
  for (int j = 0; j < Tiles::kSide; ++j) scales[j] = norm.scale(scales[j]);

  tiles.for_each_channel_range([&] {
    auto x = tiles.load(norm.x);
    __syncthreads();  // All threads are done with the parameters of the range before.
    tiles.for_each_block_channel([&](int channel, int i, int lane) {
      parameters[i][lane] = norm.parameters<R>(channel, ReadValue<R>{});
    });
    __syncthreads();
    tiles.orient(x, norm.x);
    math::visit_optional_activation(norm.activation, [&]<class Activation>(Activation) {
      const auto normalize = [&](int i, typename Tiles::Line& line) {
        const Array<R, 2> own = parameters[i][tiles.lane];
        line.fill([&, x = line](int j) {
          const R normalized = (x.get(j) - means[j]) * scales[j];
          return Activation::template value<Tiles::kPrecision>(normalized * own[0] + own[1]);
        });
      };
      Tiles::for_each_line(normalize, x);
    });
    tiles.store(x, norm.result);
  });
}

}  // namespace cuda

void normalize_channels(Gpu gpu, const ChannelNorm& norm) {
  using namespace cuda;
  visit_tiles(norm.sizes, {norm.x, norm.result}, [&]<class Tiles>() {
    const TileGrid grid = TileGrid::across_channels(gpu, norm.sizes, Tiles::kSide);
    launch(gpu, channel_norm_kernel<Tiles>, grid.grid(), norm, grid);
  });
}

}  // namespace fused_ops
