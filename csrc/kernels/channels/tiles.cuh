// A thread's square of channels and positions. Its packs run along whichever of the two is
// innermost in a tensor, and it is transposed in registers. So one kernel reads and writes both
// layouts.
#pragma once

#include <algorithm>
#include <bit>

#include "core/map_plan.h"
#include "core/planes.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"

namespace fused_ops::cuda {

constexpr int kTileThreads = 128, kMostChannelLanes = 16;

// How blocks cover the planes. A *step* is the positions that a block's threads hold at once.
struct TileGrid {
  PlaneSizes sizes;
  int channel_lanes;  // Neighbouring threads with different channels. It is a power of two.
  uint32_t channel_blocks, position_blocks;
  int steps;  // In a block.

  // With `most_steps` above 1, blocks take several where that leaves enough to fill the GPU.
  TileGrid(Gpu gpu, const PlaneSizes& sizes, int side, std::initializer_list<Planes> tensors,
           int most_steps = 1)
      : sizes(sizes) {
    // Eight lanes read a whole cache line of channels. Small planes need more to fill a block.
    const auto needs_lanes = [](const Planes& each) { return each && each.is_channels_last(); };
    const int64_t for_layout = std::ranges::any_of(tensors, needs_lanes) ? 8 : 1;
    const int64_t for_size =
        kTileThreads / std::bit_ceil<uint64_t>(ceil_div(sizes.positions, side));
    const int64_t useful = std::bit_ceil<uint64_t>(ceil_div(sizes.channels, side));
    channel_lanes = std::min({std::max(for_layout, for_size), useful, int64_t{kMostChannelLanes}});
    channel_blocks = ceil_div(sizes.channels, channel_lanes * side);
    const int64_t all_steps = ceil_div(sizes.positions, kTileThreads / channel_lanes * side);
    const int64_t enough = 12 * device_info(gpu.device).multiprocessors;
    steps = std::clamp<int64_t>(sizes.samples * channel_blocks * all_steps / enough, 1, most_steps);
    position_blocks = ceil_div(all_steps, steps);
  }

  // Each block has all channels, and so few positions that it can read them again from the cache.
  static TileGrid across_channels(Gpu gpu, const PlaneSizes& sizes, int side) {
    TileGrid grid(gpu, sizes, side, {});
    const int64_t useful = std::bit_ceil<uint64_t>(ceil_div(sizes.channels, side));
    const bool are_eight_uneven = sizes.channels % (8 * side) && sizes.channels % (4 * side) == 0;
    grid.channel_lanes = std::min<int64_t>(useful, are_eight_uneven ? 4 : 8);
    grid.channel_blocks = 1;
    grid.position_blocks = ceil_div(sizes.positions, kTileThreads / grid.channel_lanes * side);
    return grid;
  }

  Grid grid() const {
    return {uint32_t(sizes.samples * channel_blocks * position_blocks), kTileThreads};
  }
};

// Without kIsPacked, T is the type of the arithmetic, and tensors have any dtype and strides.
template <class T, bool kIsPacked>
class Tiles {
 public:
  using R = RealOf<T>;
  static constexpr Precision kPrecision = kPrecisionOf<T>;
  static constexpr int kSide = kIsPacked ? kPackBytes / sizeof(T) : 2;
  static_assert(kMostChannelLanes * kSide <= kTileThreads, "Each channel needs a thread.");
  using Line = Pack<T, kSide>;
  using Tile = Array<Line, kSide>;  // By channel, then by position.

  // A second pass goes `backwards`, so that it starts with what the first left in the L2 cache.
  __device__ __forceinline__ Tiles(const TileGrid& grid, bool backwards = false) : grid_(grid) {
    const uint32_t block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const uint32_t rest = block / grid.channel_blocks;
    sample = rest / grid.position_blocks, position_block = rest % grid.position_blocks;
    first_channel_ = block % grid.channel_blocks * grid.channel_lanes * kSide;
    const int shift = __ffs(grid.channel_lanes) - 1;
    lane = threadIdx.x & (grid.channel_lanes - 1);
    step_ = (kTileThreads >> shift) * kSide;
    position_ = int64_t(position_block) * grid.steps * step_ + (threadIdx.x >> shift) * kSide;
  }

  __device__ __forceinline__ void advance() { position_ += step_; }

  // For a block that covers all channels: calls use() with the tile at each range of them in turn.
  template <class Use>
  __device__ __forceinline__ void for_each_channel_range(Use use) {
    FUSED_OPS_NO_UNROLL
    for (first_channel_ = 0; first_channel_ < grid_.sizes.channels;
         first_channel_ += grid_.channel_lanes * kSide) {
      use();
    }
  }

  // How many channels exist from the tile's first one on. It may be negative.
  __device__ __forceinline__ int channels() const {
    return grid_.sizes.channels - (first_channel_ + lane * kSide);
  }

  // How many of the tile's positions exist.
  __device__ __forceinline__ int positions() const {
    return max(min(grid_.sizes.positions - position_, int64_t{kSide}), int64_t{0});
  }

  // Calls use(channel, i, lane) in one thread for each of the block's channels. The thread in that
  // `lane` holds it as line number i.
  template <class Use>
  __device__ __forceinline__ void for_each_block_channel(Use use) const {
    const int channel = first_channel_ + threadIdx.x;
    if (threadIdx.x < grid_.channel_lanes * kSide && channel < grid_.sizes.channels) {
      use(channel, threadIdx.x % kSide, threadIdx.x / kSide);
    }
  }

  // Zeros stand for what does not exist.
  __device__ __forceinline__ Tile load(const Planes& planes) const {
    Tile tile{};
    if constexpr (kIsPacked) {
      for_each_pack(planes, [&](int i, T* address) { tile[i] = load_pack<kSide>(address); });
    } else {
      for_each_element(planes, [&](int i, int j, auto* address) {
        tile[i].items[j] = load_pack<1>(address).get(0);
      });
    }
    return tile;
  }

  // Makes a loaded tile's lines its channels. This waits for the loads, so it comes after all.
  __device__ __forceinline__ void orient(Tile& tile, const Planes& planes) const {
    if (!kIsPacked || !planes.is_channels_last()) return;
    const Tile before = tile;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if constexpr (kIs16BitFloat<T>) {
#pragma unroll
        for (int j = 0; j < kSide / 2; ++j) {
          tile[i].words[j] = __byte_perm(before[2 * j].words[i / 2], before[2 * j + 1].words[i / 2],
                                         i % 2 ? 0x7632 : 0x5410);
        }
      } else {
        tile[i].fill([&](int j) { return before[j].get(i); });
      }
    }
  }

  __device__ __forceinline__ void store(Tile tile, const Planes& planes) const {
    orient(tile, planes);
    if constexpr (kIsPacked) {
      for_each_pack(planes, [&](int i, T* address) { store_pack(address, tile[i]); });
    } else {
      for_each_element(planes, [&](int i, int j, auto* address) {
        store_pack<1>(address, [&](int) { return tile[i].get(j); });
      });
    }
  }

  // Calls use(i, first items...) for each line number i, which may change those items. Unrolled for
  // each activation, this would be far too much code. A loop cannot index registers, so they
  // rotate.
  template <class Use, class... Arrays>
  static __device__ __forceinline__ void for_each_line(Use use, Arrays&... arrays) {
#pragma unroll(kSide > 4 ? 2 : 1)
    for (int i = 0; i < kSide; ++i) {
      use(i, arrays[0]...);
      (rotate(arrays), ...);
    }
  }

  int sample, position_block, lane;

 private:
  template <class Item>
  static __device__ __forceinline__ void rotate(Array<Item, kSide>& items) {
    const Item first = items[0];
#pragma unroll
    for (int i = 0; i + 1 < kSide; ++i) items[i] = items[i + 1];
    items[kSide - 1] = first;
  }

  __device__ __forceinline__ int64_t start(const Planes& planes) const {
    return planes.offset(sample, first_channel_ + lane * kSide, position_);
  }

  template <class Use>
  __device__ __forceinline__ void for_each_pack(const Planes& planes, Use use) const {
    const bool is_last = planes.is_channels_last();
    const bool exists = planes && channels() > 0 && positions() > 0;
    const int count = !exists ? 0 : is_last ? positions() : channels();
    const int64_t stride = is_last ? planes.position_stride : planes.channel_stride;
    T* address = reinterpret_cast<T*>(planes.buffer.data) + start(planes);
#pragma unroll
    for (int i = 0; i < kSide; ++i, address += stride) {
      if (i < count) use(i, address);
    }
  }

  template <class Use>
  __device__ __forceinline__ void for_each_element(const Planes& planes, Use use) const {
    Floats<R>(planes.buffer.data, planes.buffer.dtype).visit([&](auto* elements) {
#pragma unroll
      for (int k = 0; k < kSide * kSide; ++k) {
        const int i = k / kSide, j = k % kSide;
        if (planes && i < channels() && j < positions()) {
          use(i, j, elements + start(planes) + planes.offset(0, i, j));
        }
      }
    });
  }

  const TileGrid& grid_;
  int first_channel_, step_;
  int64_t position_;
};

// Reads one value of any tensor.
template <class R>
struct ReadValue {
  __device__ __forceinline__ double operator()(const Planes& planes, int64_t offset) const {
    return Floats<R>(planes.buffer.data, planes.buffer.dtype).get(offset);
  }
};

// Calls visit<Tiles>() with those that suit all of these tensors. The first one is present.
template <class Visitor>
void visit_tiles(const PlaneSizes& sizes, std::initializer_list<Planes> tensors, Visitor&& visit) {
  visit_float(tensors.begin()->buffer.dtype, [&]<class T>() {
    if constexpr (sizeof(T) < 8) {
      const auto packs = [&](const Planes& p) {
        return p.packs_into(sizes, kPackBytes / sizeof(T));
      };
      if (std::ranges::all_of(tensors, packs)) return visit.template operator()<Tiles<T, true>>();
    }
    visit.template operator()<Tiles<RealOf<T>, false>>();
  });
}

}  // namespace fused_ops::cuda
