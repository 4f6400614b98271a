// A group norm takes three launches in each direction. The first adds up parts of planes all over
// the GPU, the second joins those for each group, and the third maps the elements.
#include "api/channels.h"
#include "kernels/channels/tiles.cuh"
#include "kernels/common/row.cuh"

namespace fused_ops {
namespace cuda {

// This bounds the terms of a thread's sums, which are in the type of the arithmetic.
constexpr int kMostSteps = 8;
constexpr int kTileWarps = kTileThreads / kWarpSize;
constexpr int kGroupThreads = 256, kGroupWarps = kGroupThreads / kWarpSize;

template <int kCount>
using Sums = Array<double, kCount>;

// Adds each line's sums over the block. `partials` is by sample, channel and position block.
template <class Tiles, int kCount, class SumsOf>
__device__ __forceinline__ void store_partials(const Tiles& tiles, const TileGrid& grid,
                                               Sums<kCount>* partials, SumsOf sums_of) {
  __shared__ Sums<kCount> staged[kTileWarps][Tiles::kSide][kMostChannelLanes];
#pragma unroll
  for (int i = 0; i < Tiles::kSide; ++i) {
    auto sums = sums_of(i);
    FUSED_OPS_NO_UNROLL
    for (int bit = grid.channel_lanes; bit < kWarpSize; bit *= 2) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) sums[k] += __shfl_xor_sync(~0u, sums[k], bit);
    }
    if (threadIdx.x % kWarpSize >= grid.channel_lanes) continue;
#pragma unroll
    for (int k = 0; k < kCount; ++k) staged[threadIdx.x / kWarpSize][i][tiles.lane][k] = sums[k];
  }
  __syncthreads();
  tiles.for_each_block_channel([&](int channel, int i, int lane) {
    Sums<kCount> total{};
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) total = Add{}(total, staged[warp][i][lane]);
    const int64_t plane = tiles.sample * grid.sizes.channels + channel;
    partials[plane * grid.position_blocks + tiles.position_block] = total;
  });
}

// Gives the total to every thread.
template <int kCount>
__device__ __forceinline__ Sums<kCount> add_over_warps(const Sums<kCount>& of_warp) {
  __shared__ Sums<kCount> staged[kGroupWarps];
  if (threadIdx.x % kWarpSize == 0) staged[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  Sums<kCount> total{};
#pragma unroll
  for (int warp = 0; warp < kGroupWarps; ++warp) total = Add{}(total, staged[warp]);
  return total;
}

__device__ __forceinline__ int group_of(const GroupNorm& norm, int channel) {
  return channel / int(norm.group_channels());
}

// A thread sums the distances from its own first value, which keeps float32 from cancelling. It
// then turns those into distances from the group's pivot, in float64.
template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 5)
    sum_values_kernel(const __grid_constant__ GroupNorm norm, const __grid_constant__ TileGrid grid,
                      Sums<2>* partials) {
  using R = typename Tiles::R;
  constexpr int kSide = Tiles::kSide;
  __shared__ double offsets[kSide][kMostChannelLanes];
  Tiles tiles(grid);
  await_earlier_kernels();
  R origins[kSide], sums[kSide] = {}, squares[kSide] = {};
  int count = 0;
  FUSED_OPS_NO_UNROLL
  for (int step = 0; step < grid.steps; ++step, tiles.advance()) {
    auto x = tiles.load(norm.x);
    tiles.orient(x, norm.x);
    const int positions = tiles.positions();
    count += positions;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (step == 0) origins[i] = x[i].get(0);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        const R distance = x[i].get(j) - origins[i];
        if (j < positions) sums[i] += distance, squares[i] += distance * distance;
      }
    }
  }
  tiles.for_each_block_channel([&](int channel, int i, int lane) {
    offsets[i][lane] = norm.addend(tiles.sample, channel, ReadValue<R>{}) -
                       norm.pivot(tiles.sample, group_of(norm, channel), ReadValue<R>{});
  });
  __syncthreads();
  store_partials(tiles, grid, partials, [&](int i) {
    const double shift = origins[i] + offsets[i][tiles.lane], sum = sums[i] + count * shift;
    return Sums<2>{sum, squares[i] + shift * (sum + sums[i])};
  });
}

// A block for each group of each sample.
template <class R>
__global__ void __launch_bounds__(kGroupThreads)
    moments_kernel(const __grid_constant__ GroupNorm norm, int64_t count, Sums<2>* partials) {
  await_earlier_kernels();
  const uint32_t groups = norm.groups;
  const double pivot = norm.pivot(blockIdx.x / groups, blockIdx.x % groups, ReadValue<R>{});
  Sums<2> sums{};
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += kGroupThreads) {
    sums = Add{}(sums, partials[blockIdx.x * count + i]);
  }
  sums = add_over_warps(combine_lanes(sums, 1, kWarpSize, Add{}));
  if (threadIdx.x > 0) return;
  const double values = double(norm.group_channels()) * norm.sizes.positions;
  norm.moments[blockIdx.x] = math::GroupMoments::of(pivot, sums[0], sums[1], values, norm.eps);
}

template <class Tiles>
using BlockTerms = math::ChannelTerms<typename Tiles::R>[Tiles::kSide][kMostChannelLanes];

// `slopes` is null, or by sample and group.
template <class Tiles>
__device__ __forceinline__ void find_terms(const Tiles& tiles, const GroupNorm& norm,
                                           math::GroupSlopes* slopes, BlockTerms<Tiles>& terms) {
  using R = typename Tiles::R;
  tiles.for_each_block_channel([&](int channel, int i, int lane) {
    const int group = group_of(norm, channel);
    const auto own = slopes ? slopes[tiles.sample * norm.groups + group] : math::GroupSlopes{};
    terms[i][lane] = norm.channel<R>(tiles.sample, group, channel, ReadValue<R>{}).terms(own);
  });
  __syncthreads();
}

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 5)
    normalize_kernel(const __grid_constant__ GroupNorm norm, const __grid_constant__ TileGrid grid,
                     const __grid_constant__ Planes result) {
  __shared__ BlockTerms<Tiles> terms;
  const Tiles tiles(grid, /*backwards=*/true);
  await_earlier_kernels();
  auto x = tiles.load(norm.x);
  find_terms(tiles, norm, nullptr, terms);
  tiles.orient(x, norm.x);
  math::visit_optional_activation(norm.activation, [&]<class Activation>(Activation) {
    const auto normalize = [&](int i, typename Tiles::Line& line) {
      const auto own = terms[i][tiles.lane];
      line.fill([&, x = line](int j) {
        return own.template result<Activation, Tiles::kPrecision>(x.get(j));
      });
    };
    Tiles::for_each_line(normalize, x);
  });
  tiles.store(x, result);
}

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 3)
    sum_gradients_kernel(const __grid_constant__ GroupNorm norm,
                         const __grid_constant__ TileGrid grid, const __grid_constant__ Planes grad,
                         Sums<3>* partials) {
  using R = typename Tiles::R;
  using Line = typename Tiles::Line;
  __shared__ BlockTerms<Tiles> terms;
  Tiles tiles(grid);
  await_earlier_kernels();
  find_terms(tiles, norm, nullptr, terms);
  Array<Array<R, 3>, Tiles::kSide> sums{};
  FUSED_OPS_NO_UNROLL
  for (int step = 0; step < grid.steps; ++step, tiles.advance()) {
    auto x = tiles.load(norm.x), grads = tiles.load(grad);
    tiles.orient(x, norm.x), tiles.orient(grads, grad);
    const int positions = tiles.positions();
    math::visit_optional_activation(norm.activation, [&]<class Activation>(Activation) {
      const auto add = [&](int i, const Line& x, const Line& grads, Array<R, 3>& sum) {
        const auto own = terms[i][tiles.lane];
#pragma unroll
        for (int j = 0; j < Tiles::kSide; ++j) {
          const R centred = x.get(j) - own.centre;
          const R inner =
              own.template before_activation<Activation, Tiles::kPrecision>(x.get(j), grads.get(j));
          if (j < positions) sum[0] += inner, sum[1] += inner * centred, sum[2] += centred;
        }
      };
      Tiles::for_each_line(add, x, grads, sums);
    });
  }
  store_partials(tiles, grid, partials, [&](int i) { return sums[i]; });
}

// A block for each group of each sample, and a warp for each of its channels in turn.
template <class R>
__global__ void __launch_bounds__(kGroupThreads)
    slopes_kernel(const __grid_constant__ GroupNorm norm, uint32_t parts, Sums<3>* partials,
                  math::GroupSlopes* slopes, R* terms) {
  const uint32_t groups = norm.groups, sample = blockIdx.x / groups, group = blockIdx.x % groups;
  const int channels = norm.group_channels(), lane = threadIdx.x % kWarpSize;
  const int64_t first = int64_t(blockIdx.x) * channels;
  const int64_t planes = norm.sizes.samples * norm.sizes.channels;
  const auto channel = [&](int k) {
    return norm.channel<R>(sample, group, group * channels + k, ReadValue<R>{});
  };
  await_earlier_kernels();
  Sums<2> weighted{};
  FUSED_OPS_NO_UNROLL
  for (int k = threadIdx.x / kWarpSize; k < channels; k += kGroupWarps) {
    const math::Channel<R> own = channel(k);
    Sums<3> sums{};
    Sums<3>* const of_plane = partials + (first + k) * parts;
#pragma unroll 4
    for (uint32_t i = lane; i < parts; i += kWarpSize) sums = Add{}(sums, of_plane[i]);
    sums = combine_lanes(sums, 1, kWarpSize, Add{});
    weighted = Add{}(weighted, {own.weight * sums[0], own.weight * own.weight_grad(sums)});
    if (lane == 0) of_plane[0] = sums;
  }
  weighted = add_over_warps(weighted);
  const double positions = norm.sizes.positions, values = positions * channels;
  const math::GroupSlopes means{weighted[0] / values, weighted[1] / values};
  if (threadIdx.x == 0) slopes[blockIdx.x] = means;
  FUSED_OPS_NO_UNROLL
  for (int k = threadIdx.x; k < channels; k += kGroupThreads) {
    const math::Channel<R> own = channel(k);
    const Sums<3> sums = partials[(first + k) * parts];
    terms[first + k] = own.weight_grad(sums);
    terms[planes + first + k] = sums[0];
    terms[2 * planes + first + k] = own.addend_grad(sums, means, positions);
  }
}

template <class Tiles>
__global__ void __launch_bounds__(kTileThreads, 3)
    x_grad_kernel(const __grid_constant__ GroupNorm norm, const __grid_constant__ TileGrid grid,
                  const __grid_constant__ Planes grad, const __grid_constant__ Planes x_grad,
                  math::GroupSlopes* slopes) {
  using Line = typename Tiles::Line;
  __shared__ BlockTerms<Tiles> terms;
  const Tiles tiles(grid, /*backwards=*/true);
  await_earlier_kernels();
  auto x = tiles.load(norm.x), grads = tiles.load(grad);
  find_terms(tiles, norm, slopes, terms);
  tiles.orient(x, norm.x), tiles.orient(grads, grad);
  math::visit_optional_activation(norm.activation, [&]<class Activation>(Activation) {
    const auto differentiate = [&](int i, Line& line, const Line& grads) {
      const auto own = terms[i][tiles.lane];
      line.fill([&, x = line](int j) {
        return own.template x_grad<Activation, Tiles::kPrecision>(x.get(j), grads.get(j));
      });
    };
    Tiles::for_each_line(differentiate, x, grads);
  });
  tiles.store(x, x_grad);
}

Grid block_for_each_group(const GroupNorm& norm) {
  return {uint32_t(norm.sizes.samples * norm.groups), kGroupThreads};
}

}  // namespace cuda

void group_norm_forward(Gpu gpu, const GroupNorm& norm, const Planes& result) {
  using namespace cuda;
  const PlaneSizes& sizes = norm.sizes;
  visit_tiles(sizes, {norm.x}, [&]<class Tiles>() {
    const TileGrid grid(gpu, sizes, Tiles::kSide, {norm.x}, kMostSteps);
    const int64_t count = sizes.samples * sizes.channels * grid.position_blocks;
    const auto memory = gpu.allocate(gpu.device, count * sizeof(Sums<2>));
    const auto partials = reinterpret_cast<Sums<2>*>(memory.get());
    launch(gpu, sum_values_kernel<Tiles>, grid.grid(), norm, grid, partials);
    launch(gpu, moments_kernel<typename Tiles::R>, block_for_each_group(norm), norm,
           norm.group_channels() * grid.position_blocks, partials);
  });
  visit_tiles(sizes, {norm.x, result}, [&]<class Tiles>() {
    const TileGrid grid(gpu, sizes, Tiles::kSide, {norm.x, result});
    launch(gpu, normalize_kernel<Tiles>, grid.grid(), norm, grid, result);
  });
}

void group_norm_backward(Gpu gpu, const GroupNorm& norm, const Planes& grad, const Planes& x_grad,
                         Buffer terms) {
  using namespace cuda;
  const PlaneSizes& sizes = norm.sizes;
  const auto tensors = {norm.x, grad, x_grad};
  visit_tiles(sizes, tensors, [&]<class Tiles>() {
    using R = typename Tiles::R;
    const TileGrid grid(gpu, sizes, Tiles::kSide, tensors, kMostSteps);
    const int64_t count = sizes.samples * sizes.channels * grid.position_blocks;
    const auto memory = gpu.allocate(
        gpu.device, count * sizeof(Sums<3>) + sizes.samples * norm.groups * sizeof(Sums<2>));
    const auto partials = reinterpret_cast<Sums<3>*>(memory.get());
    const auto slopes = reinterpret_cast<math::GroupSlopes*>(partials + count);
    launch(gpu, sum_gradients_kernel<Tiles>, grid.grid(), norm, grid, grad, partials);
    launch(gpu, slopes_kernel<R>, block_for_each_group(norm), norm, grid.position_blocks, partials,
           slopes, reinterpret_cast<R*>(terms.data));
    if (!x_grad) return;
    const TileGrid single(gpu, sizes, Tiles::kSide, tensors);
    launch(gpu, x_grad_kernel<Tiles>, single.grid(), norm, single, grad, x_grad, slopes);
  });
}

}  // namespace fused_ops
