// The elementwise kernel: applies a functor to every element of a Loop.
#pragma once

#include "core/indexer.h"
#include "core/map_plan.h"
#include "kernels/launch.cuh"
#include "kernels/operands.cuh"

namespace fused_ops::cuda {

constexpr int kMapThreads = 256;

// A thread needs about this many bytes in flight to keep the memory busy, so with narrow packs it
// takes several.
constexpr int kMapBytesPerThread = 32;

template <class Operands, int kWidth>
constexpr int kMapPacks =
    std::min<int>(8, ceil_div(kMapBytesPerThread, kWidth* Operands::kInputBytes));

template <int kWidth, class Operands, class Functor>
__global__ __launch_bounds__(kMapThreads) void map_kernel(
    const Functor functor, const Operands operands, const uint32_t pack_count,
    const __grid_constant__ Indexer<uint32_t, Operands::kCount> indexer) {
  constexpr int kPacks = kMapPacks<Operands, kWidth>;
  const uint32_t first = blockIdx.x * (kMapThreads * kPacks) + threadIdx.x;
  if (first >= pack_count) return;

  // Packs past the end read the last one again, which spares the loads a branch.
  Array<uint32_t, kPacks> indices{first};
#pragma unroll
  for (int p = 1; p < kPacks; ++p) indices[p] = min(first + p * kMapThreads, pack_count - 1);
  const auto positions = indexer.locate(indices);

  await_earlier_kernels();
  typename Operands::template Loaded<kWidth> inputs[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) inputs[p] = operands.template load<kWidth>(positions[p]);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const auto results = Operands::template apply<kWidth>(functor, inputs[p]);
    if (first + p * kMapThreads < pack_count) {
      operands.template store<kWidth>(positions[p], results);
    }
  }
}

// `piece` comes from for_each_piece, and packs into kWidth.
template <int kWidth, class Operands, class Functor>
void launch_map(Gpu gpu, const Loop& piece, const Functor& functor) {
  const uint32_t pack_count = element_count(piece.axes) / kWidth;
  const uint32_t blocks = ceil_div(pack_count, kMapThreads * kMapPacks<Operands, kWidth>);
  launch(gpu, map_kernel<kWidth, Operands, Functor>, {blocks, kMapThreads}, functor,
         Operands(piece), pack_count, Indexer<uint32_t, Operands::kCount>(piece.axes, kWidth));
}

template <class Operands, class Functor>
void map(Gpu gpu, const Loop& loop, const Functor& functor) {
  for_each_piece(loop, Operands::kWidest, [&](const Loop& piece) {
    visit_width<Operands>([&](int width) { return packs_into(piece, width); },
                          [&]<int kWidth>() { launch_map<kWidth, Operands>(gpu, piece, functor); });
  });
}

// Runs the loop only if all of it packs into 16 bytes, and says whether it did. It compiles one
// kernel, for shortcuts that have a general path to fall back on.
template <class Operands, class Functor>
bool map_if_packed(Gpu gpu, const Loop& loop, const Functor& functor) {
  constexpr int kWidth = Operands::kWidest;
  std::vector<Loop> pieces;
  for_each_piece(loop, kWidth, [&](const Loop& piece) { pieces.push_back(piece); });
  for (const Loop& piece : pieces) {
    if (!packs_into(piece, kWidth)) return false;
  }
  for (const Loop& piece : pieces) launch_map<kWidth, Operands>(gpu, piece, functor);
  return true;
}

}  // namespace fused_ops::cuda
