// A thread turns two packs of features in each of a few heads, which share the tables that it
// loads.
#include "api/rotations.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/map.cuh"
#include "math/rotations.h"

namespace fused_ops {
namespace cuda {

enum RotaryOperand { kX, kCos, kSin, kResult, kRotaryOperands };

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

// A table's values for two packs of x. Adjacent features that share one both get it.
template <bool kAdjacent, int kWidth, class R, class Table>
__device__ __forceinline__ Array<Array<R, kWidth>, 2> load_table(const Table* first, int64_t second,
                                                                 bool is_per_pair) {
  if constexpr (kAdjacent) {
    if (is_per_pair) {
      const Pack<Table, kWidth / 2> packs[] = {load_pack<kWidth / 2>(first),
                                               load_pack<kWidth / 2>(first + second)};
      Array<Array<R, kWidth>, 2> values;
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) {
        values[i / kWidth][i % kWidth] = packs[i / kWidth].get(i % kWidth / 2);
      }
      return values;
    }
  }
  return {widened<R>(load_pack<kWidth>(first)), widened<R>(load_pack<kWidth>(first + second))};
}

// With kAdjacent, each pack holds whole pairs. Otherwise the second holds the first's partners.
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
  const T* const x = reinterpret_cast<T*>(part.data[kX]) + position[kX];
  T* const result = reinterpret_cast<T*>(part.data[kResult]) + position[kResult];

  await_earlier_kernels();
  Pack<T, kWidth> packs[kHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    const int head = i / 2, second = i % 2;
    packs[head][second] = load_pack<kWidth>(x + part.x_heads[head] + second * part.second_pack[kX]);
  }

  if (!part.copies) {
    Array<Array<R, kWidth>, 2> cos, sin;
    Floats<R>(part.data[kCos], work.table_dtype).visit([&]<class Table>(Table*) {
      const auto load = [&](int k) {
        return load_table<kAdjacent, kWidth, R>(
            reinterpret_cast<Table*>(part.data[k]) + position[k], part.second_pack[k],
            work.is_per_pair);
      };
      cos = load(kCos);
      sin = load(kSin);
    });
    // Feature `member` of pair i.
    const auto at = [](auto& both, int i, int member) -> R& {
      return kAdjacent ? both[2 * i / kWidth][2 * i % kWidth + member] : both[member][i];
    };
    const auto pair = [&](auto& both, int i) {
      return math::Both<R>{at(both, i, 0), at(both, i, 1)};
    };
    const auto set = [&](auto& both, int i, const math::Both<R>& values) {
      at(both, i, 0) = values[0];
      at(both, i, 1) = values[1];
    };
    if (work.is_transposed) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) set(sin, i, math::transposed(pair(sin, i)));
    }
#pragma unroll
    for (auto& [first, second] : packs) {
      Array<Array<R, kWidth>, 2> values{widened<R>(first), widened<R>(second)};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        set(values, i, math::rotated(pair(values, i), pair(cos, i), pair(sin, i)));
      }
      first.fill([&](int i) { return values[0][i]; });
      second.fill([&](int i) { return values[1][i]; });
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    const int head = i / 2, second = i % 2;
    T* const address = result + part.result_heads[head] + second * part.second_pack[kResult];
    if (head < part.heads) store_pack(address, packs[head][second]);
  }
}

// Takes the heads out of an axis along which the tables repeat. Where they do not divide evenly,
// a few results are written twice with the same bits.
void take_heads(RotaryPlan& plan) {
  plan.heads = {1, {}};
  for (Axis& axis : std::span(plan.loop.axes).subspan(1)) {
    if (axis.strides[kCos] || axis.strides[kSin] || axis.size == 1) continue;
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
    const bool is_per_pair = rotation.is_per_pair && (k == kCos || k == kSin);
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
  for (Axis& axis : rows.axes) axis.strides[kCos] = axis.strides[kSin] = 0;
  RotaryPlan plan{rows, /*copies=*/true};
  Axis& row = plan.loop.axes[0];
  const int64_t packs = (row.size - rotation.width) / width;
  row.size = ceil_div(packs, 2);
  for (int k : {kX, kResult}) {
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
    part.x_heads[head] = first * plan.heads.strides[kX];
    part.result_heads[head] = first * plan.heads.strides[kResult];
  }
  return part;
}

// One launch, unless the loops are too large for 32-bit indices.
void launch_rotary(Gpu gpu, void (*kernel)(RotaryWork), int width, std::span<const Loop> tensors,
                   const Rotation& rotation) {
  RotaryWork work{.table_dtype = tensors[0].operands[kCos].dtype,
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
