// A thread turns two packs of features in each of a few heads, which share the tables that it
// loads.
#include "api/rotations.h"
#include "kernels/common/map.cuh"
#include "kernels/rotations.cuh"

namespace fused_ops {
namespace cuda {

constexpr int kRotaryOperands = kRotaryResult + 1;

constexpr int kRotaryThreads = 128, kHeads = 4;
constexpr int kMostParts = 4;  // The turned features and the others, of q and of k.

// A loop over threads, and where each finds the rest of its work.
struct RotaryPlan {
  Loop loop;
  bool copies;
  Offsets second_pack;
  Axis heads;
};

struct RotaryPart {
  uint32_t first_block, threads;
  bool copies;
  int heads;
  char* data[kRotaryOperands];
  int64_t second_pack[kRotaryOperands];
  int64_t x_heads[kHeads], result_heads[kHeads];
  Indexer<uint32_t, kRotaryOperands> indexer;
};

struct RotaryWork {
  RotaryPart parts[kMostParts];
  int part_count;
  DType table_dtype;
  bool is_transposed, is_per_pair;
};

template <class T, int kWidth, bool kAdjacent>
__global__ __launch_bounds__(kRotaryThreads) void rotary_kernel(
    const __grid_constant__ RotaryWork work) {
  using R = RealOf<T>;
  int number = work.part_count - 1;
  while (blockIdx.x < work.parts[number].first_block) --number;
  const RotaryPart& part = work.parts[number];
  const uint32_t thread = (blockIdx.x - part.first_block) * kRotaryThreads + threadIdx.x;
  if (thread >= part.threads) return;
  const auto position = part.indexer.locate(thread);
  const T* const x = reinterpret_cast<T*>(part.data[kRotaryX]) + position[kRotaryX];
  T* const result = reinterpret_cast<T*>(part.data[kRotaryResult]) + position[kRotaryResult];

  await_earlier_kernels();
  Pack<T, kWidth> packs[kHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    const int head = i / 2, second = i % 2;
    packs[head][second] =
        load_pack<kWidth>(x + part.x_heads[head] + second * part.second_pack[kRotaryX]);
  }

  if (!part.copies) {
    Turner<R, kWidth, kAdjacent> turner;
    Floats<R>(part.data[kRotaryCos], work.table_dtype).visit([&]<class Table>(Table*) {
      const auto load = [&](int k) {
        return load_table<kAdjacent, kWidth, R>(
            reinterpret_cast<Table*>(part.data[k]) + position[k], part.second_pack[k],
            work.is_per_pair);
      };
      turner = {load(kRotaryCos), load(kRotarySin)};
    });
    if (work.is_transposed) turner.transpose();
#pragma unroll
    for (auto& [first, second] : packs) {
      const auto values = turner.turned({widened<R>(first), widened<R>(second)});
      first.fill([&](int i) { return values[0][i]; });
      second.fill([&](int i) { return values[1][i]; });
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    const int head = i / 2, second = i % 2;
    T* const address = result + part.result_heads[head] + second * part.second_pack[kRotaryResult];
    if (head < part.heads) store_pack(address, packs[head][second]);
  }
}

// Takes the heads out of an axis along which the tables repeat. Where they do not divide evenly,
// a few results are written twice with the same bits.
void take_heads(RotaryPlan& plan) {
  plan.heads = {1, {}};
  for (Axis& axis : std::span(plan.loop.axes).subspan(1)) {
    if (axis.strides[kRotaryCos] || axis.strides[kRotarySin] || axis.size == 1) continue;
    plan.heads = axis;
    axis.size = ceil_div(axis.size, kHeads);
    break;
  }
  simplify(plan.loop.axes);
}

RotaryPlan plan_turning(const Loop& rows, const Rotation& rotation, int width) {
  RotaryPlan plan{rows, /*copies=*/false};
  Axis& row = plan.loop.axes[0];
  row.size = rotation.width / 2 / width;
  for (int k = 0; k < kRotaryOperands; ++k) {
    const bool is_per_pair = rotation.is_per_pair && (k == kRotaryCos || k == kRotarySin);
    int64_t step = width, second = is_per_pair ? 0 : rotation.width / 2;
    if (rotation.is_adjacent && width == 1) {
      step = is_per_pair ? 1 : 2;
      second = !is_per_pair;
    } else if (rotation.is_adjacent && is_per_pair) {
      step = width / 2;
      second = rotation.width / 4;
    }
    plan.second_pack[k] = second * row.strides[k];
    row.strides[k] *= step;
  }
  take_heads(plan);
  return plan;
}

RotaryPlan plan_copying(Loop rows, const Rotation& rotation, int width) {
  for (Axis& axis : rows.axes) axis.strides[kRotaryCos] = axis.strides[kRotarySin] = 0;
  RotaryPlan plan{rows, /*copies=*/true};
  Axis& row = plan.loop.axes[0];
  const int64_t packs = (row.size - rotation.width) / width;
  row.size = ceil_div(packs, 2);
  for (int k : {kRotaryX, kRotaryResult}) {
    Buffer& operand = plan.loop.operands[k];
    operand.data += rotation.width * row.strides[k] * operand.element_size;
    row.strides[k] *= width;
    plan.second_pack[k] = (packs - row.size) * row.strides[k];
  }
  take_heads(plan);
  return plan;
}

RotaryPart make_part(const RotaryPlan& plan, const Loop& piece, uint32_t first_block) {
  const int64_t step = ceil_div(plan.heads.size, kHeads);
  RotaryPart part{.first_block = first_block,
                  .threads = uint32_t(element_count(piece.axes)),
                  .copies = plan.copies,
                  .heads = int(ceil_div(plan.heads.size, step)),
                  .indexer = {piece.axes, 1}};
  for (int k = 0; k < kRotaryOperands; ++k) {
    part.data[k] = piece.operands[k].data;
    part.second_pack[k] = plan.second_pack[k];
  }
  for (int head = 0; head < kHeads; ++head) {
    const int64_t first = std::min(head * step, plan.heads.size - step);
    part.x_heads[head] = first * plan.heads.strides[kRotaryX];
    part.result_heads[head] = first * plan.heads.strides[kRotaryResult];
  }
  return part;
}

// One launch, unless the loops are too large for 32-bit indices.
void launch_rotary(Gpu gpu, void (*kernel)(RotaryWork), int width, std::span<const Loop> tensors,
                   const Rotation& rotation) {
  RotaryWork work{.table_dtype = tensors[0].operands[kRotaryCos].dtype,
                  .is_transposed = rotation.is_transposed,
                  .is_per_pair = rotation.is_per_pair};
  uint32_t blocks = 0;
  const auto flush = [&] {
    launch(gpu, kernel, {blocks, kRotaryThreads}, work);
    blocks = work.part_count = 0;
  };
  const auto add = [&](const RotaryPlan& plan) {
    const auto add_piece = [&](const Loop& piece) {
      if (work.part_count == kMostParts) flush();
      const RotaryPart& part = work.parts[work.part_count++] = make_part(plan, piece, blocks);
      blocks += ceil_div(part.threads, kRotaryThreads);
    };
    for_each_piece(plan.loop, 1, std::ref(add_piece));
  };
  for (const Loop& rows : tensors) {
    if (rotation.width > 0) add(plan_turning(rows, rotation, width));
    if (rotation.width < rows.axes[0].size) add(plan_copying(rows, rotation, width));
  }
  flush();
}

}  // namespace cuda

void rotate(Gpu gpu, std::span<const Loop> tensors, const Rotation& rotation) {
  visit_float(tensors[0].operands[0].dtype, [&]<class T>() {
    const auto run = [&]<int kWidth>() {
      constexpr bool kHoldsPairs = kWidth > 1;
      const auto kernel = rotation.is_adjacent ? cuda::rotary_kernel<T, kWidth, kHoldsPairs>
                                               : cuda::rotary_kernel<T, kWidth, false>;
      cuda::launch_rotary(gpu, kernel, kWidth, tensors, rotation);
    };
    const auto suits = [&](int width) {
      const auto packs = [&](const Loop& rows) { return packs_into(rows, width); };
      return rotation.width % (2 * width) == 0 && std::ranges::all_of(tensors, packs);
    };
    // Heads of 72 or 88 features have halves that only half a pack divides.
    if constexpr (sizeof(T) == 2) {
      if (suits(8)) return run.template operator()<8>();
    }
    if constexpr (sizeof(T) <= 4) {
      if (suits(4)) return run.template operator()<4>();
    }
    run.template operator()<1>();
  });
}

}  // namespace fused_ops
