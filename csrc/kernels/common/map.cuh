// The elementwise kernel: applies a functor to every element of a Loop.
#pragma once

#include <vector>

#include "core/indexer.h"
#include "core/map_plan.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/operands.cuh"

namespace fused_ops::cuda {

constexpr int kMapThreads = 256;

// This many bytes in flight for each thread keep the memory busy. An operator whose inputs come
// partly from cache asks for more.
constexpr int kMapBytes = 32;

// The work of one launch: thread i takes the pack at indexer.locate(i) in each segment.
template <class Operands, int kSegments>
struct MapWork {
  uint32_t threads;
  Operands segments[kSegments];
  Indexer<uint32_t, Operands::kCount> indexer;

  // `piece` comes from for_each_piece, and packs into `width`.
  MapWork(const Loop& piece, int width) : MapWork(piece, width, {piece, width, kSegments}) {}

  Grid grid() const { return {uint32_t(ceil_div(threads, kMapThreads)), kMapThreads}; }

 private:
  MapWork(const Loop& piece, int width, const Segments& cut)
      : threads(element_count(cut.axes) / width), indexer(cut.axes, width) {
    for (int s = 0; s < kSegments; ++s) segments[s] = Operands::of(piece) + cut.start(s);
  }
};

template <int kWidth, int kSegments, class Operands, class Functor>
__global__ __launch_bounds__(kMapThreads) void map_kernel(
    const Functor functor, const __grid_constant__ MapWork<Operands, kSegments> work) {
  const uint32_t thread = blockIdx.x * kMapThreads + threadIdx.x;
  if (thread >= work.threads) return;
  const auto position = work.indexer.locate(thread);

  await_earlier_kernels();
  typename Operands::template Loaded<kWidth> inputs[kSegments];
#pragma unroll
  for (int s = 0; s < kSegments; ++s) {
    inputs[s] = (work.segments[s] + position).template load<kWidth>();
  }
#pragma unroll
  for (int s = 0; s < kSegments; ++s) {
    const auto results = Operands::template apply<kWidth>(functor, inputs[s]);
    (work.segments[s] + position).template store<kWidth>(results);
  }
}

template <int kWidth, int kBytes, class Operands, class Functor>
void launch_map(Gpu gpu, const Loop& piece, const Functor& functor) {
  constexpr int kSegments = packs_for<Operands>(kBytes, kWidth);
  const MapWork<Operands, kSegments> work(piece, kWidth);
  launch(gpu, map_kernel<kWidth, kSegments, Operands, Functor>, work.grid(), functor, work);
}

template <class Operands, int kBytes = kMapBytes, class Functor>
void map(Gpu gpu, const Loop& loop, const Functor& functor) {
  const auto run = [&](const Loop& piece) {
    visit_width<Operands>(
        [&](int width) { return packs_into(piece, width); },
        [&]<int kWidth>() { launch_map<kWidth, kBytes, Operands>(gpu, piece, functor); });
  };
  for_each_piece(loop, Operands::kWidest, std::ref(run));
}

// Runs the loop only if all of it suits 16-byte packs, and says whether it did. It compiles one
// kernel, for shortcuts that have a general path to fall back on.
template <class Operands, int kBytes = kMapBytes, class Functor>
bool map_if_packed(Gpu gpu, const Loop& loop, const Functor& functor) {
  constexpr int kWidth = Operands::kWidest;
  // Spares the usual case, which fails here, the copies below.
  if (!Operands::is_uniform_along(loop.axes[0])) return false;
  std::vector<Loop> pieces;
  for_each_piece(Operands::with_uniform_marked(loop), kWidth,
                 [&](const Loop& piece) { pieces.push_back(piece); });
  for (const Loop& piece : pieces) {
    if (!packs_into(piece, kWidth)) return false;
  }
  for (const Loop& piece : pieces) launch_map<kWidth, kBytes, Operands>(gpu, piece, functor);
  return true;
}

}  // namespace fused_ops::cuda
