// The row kernel: reduces each row and then maps it, and may add up terms down the columns.
#pragma once

#include <concepts>

#include "api/partials.h"
#include "core/row_plan.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/row.cuh"

namespace fused_ops::cuda {

// Its methods take a Row: load_shared() gives what all rows use and load() one row's inputs, from
// which operator()(row, shared, inputs, column_sums) makes that row's outputs.
template <class Op>
concept RowOperation = requires {
  typename Op::R;
  typename Op::Row;
  { Op::kWidth * Op::kPacks } -> std::same_as<int>;  // The elements that a thread holds.
  { Op::kUsualThreads + Op::kMostThreads } -> std::same_as<int>;  // In a block.
  { +Op::kReductions } -> std::same_as<int>;                      // The most calls of Row::reduce.
  { +Op::kColumnSums } -> std::same_as<int>;
};

// One that writes nothing for each element need not read a shared row again after its reduction.
template <class Op>
concept OnlyReduces = Op::kOnlyReduces;

// One whose rows come in groups, each with column sums of its own. A block stays within one group.
template <class Op>
concept SumsByGroup = Op::kSumsByGroup;

template <class Op>
using RowOf = typename Op::Row;

template <class T, class Op>
using ForColumnSums = Array<T, Op::kColumnSums ? Op::kColumnSums : 1>;

// A thread's sums over its rows, by pack and element.
template <class Op>
using ColumnSums = ForColumnSums<Array<Array<typename Op::R, Op::kWidth>, Op::kPacks>, Op>;

// Adds the sums of a block's rows, in a fixed order, into its row of `partials`.
template <class Op, class R>
__device__ __forceinline__ void store_column_sums(
    const Array<Array<R, Op::kWidth>, Op::kPacks>& sums, R* partials, int columns) {
  constexpr int kWidth = Op::kWidth;
  __shared__ Array<R, kWidth> staged[Op::kMostThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const int group = max(blockDim.x, kWarpSize);  // Shuffles add the rows within a warp.
#pragma unroll
  for (int pack = 0; pack < Op::kPacks; ++pack) {
    __syncthreads();
    staged[thread] = combine_lanes(sums[pack], blockDim.x, kWarpSize, Add{});
    __syncthreads();
    const int first = RowOf<Op>::column(pack, /*lane=*/0);
    FUSED_OPS_NO_UNROLL
    for (int i = thread; i < blockDim.x * kWidth && first + i < columns; i += threads) {
      R total = 0;
#pragma unroll 4
      for (int from = i / kWidth; from < threads; from += group) total += staged[from][i % kWidth];
      partials[int64_t(blockIdx.x) * columns + first + i] = total;
    }
  }
}

// With column sums, a block stays for many rows, and loads each while it works on the one before.
template <RowOperation Op>
__global__ __launch_bounds__(Op::kMostThreads, 1) void row_kernel(
    const Op op, const __grid_constant__ typename Op::Row::Work work,
    const ForColumnSums<typename Op::R*, Op> column_partials) {
  const uint32_t blocks = SumsByGroup<Op> ? work.blocks_in_group : gridDim.x;
  const uint32_t group = SumsByGroup<Op> ? blockIdx.x / blocks : 0;
  const int64_t rows = SumsByGroup<Op> ? work.rows_in_group : work.rows;
  const auto row_at = [&](int64_t index, int turn = 0) {
    if constexpr (SumsByGroup<Op>) index = index < rows ? group * rows + index : work.rows;
    return RowOf<Op>(work, index, turn);
  };
  int64_t index = int64_t(blockIdx.x - group * blocks) * blockDim.y + threadIdx.y;
  RowOf<Op> first = row_at(index);
  await_earlier_kernels();
  auto inputs = op.load(first);
  const auto shared = op.load_shared(first);
  ColumnSums<Op> sums{};
  if constexpr (Op::kColumnSums == 0) {
    op(first, shared, inputs, sums);
  } else {
    const int64_t step = int64_t(blocks) * blockDim.y;
    FUSED_OPS_NO_UNROLL
    for (int turn = 0; index - threadIdx.y < rows; index += step) {
      const auto current = inputs;
      inputs = op.load(row_at(index + step));
      RowOf<Op> row = row_at(index, turn);
      op(row, shared, current, sums);
      turn = row.next_turn();
    }
#pragma unroll
    for (int k = 0; k < Op::kColumnSums; ++k) {
      if (column_partials[k]) store_column_sums<Op>(sums[k], column_partials[k], work.columns);
    }
  }
}

// `rows` comes from make_grouped_rows, or with one group from make_rows. It has at most
// kMaxIndexedAxes further axes.
template <RowOperation Op, int kTotals>
void for_each_row(Gpu gpu, const Loop& rows, const Op& op, const GroupTotals<kTotals>& sums) {
  using R = typename Op::R;
  const int64_t columns = rows.axes[0].size;
  typename Op::Row::Work work{.starts = {Axes(rows.axes.begin() + 1, rows.axes.end()), 1},
                              .rows = row_count(rows),
                              .columns = int(columns)};
  std::copy_n(rows.operands.begin(), std::size(work.operands), work.operands);
  std::copy_n(rows.axes[0].strides.begin(), std::size(work.operands), work.column_strides);

  const int64_t groups = sums.group_count();
  work.rows_in_group = work.rows / groups;
  const RowShape shape{work.rows_in_group, ceil_div(columns, Op::kWidth), Op::kPacks,
                       Op::kUsualThreads, Op::kMostThreads};
  const RowGrid plan =
      Op::kColumnSums > 0
          ? plan_rows_and_columns(shape, device_info(gpu.device).multiprocessors, groups)
          : plan_rows(shape);
  Grid grid{dim3(groups * plan.blocks, plan.segments), dim3(plan.lanes, plan.rows_in_block)};
  work.segments = plan.segments, work.blocks_in_group = plan.blocks;

  ForColumnSums<R*, Op> column_partials{};
  std::shared_ptr<char> row_memory, column_memory[std::size(column_partials.items)];
  if (Op::kReductions > 0 && plan.segments > 1) {
    const size_t count = Op::kReductions * work.rows * plan.segments;
    row_memory = gpu.allocate(gpu.device, count * sizeof(*work.partials));
    work.partials = reinterpret_cast<decltype(work.partials)>(row_memory.get());
    for (; work.pass < Op::kReductions; ++work.pass) {
      launch(gpu, row_kernel<Op>, grid, op, work, column_partials);
    }
    if constexpr (OnlyReduces<Op>) grid = {dim3(work.rows), dim3(kWarpSize)}, work.columns = 0;
  }
  for (int k = 0; k < Op::kColumnSums; ++k) {
    if (!sums.totals[k].buffer.data) continue;
    column_memory[k] = gpu.allocate(gpu.device, groups * plan.blocks * columns * sizeof(R));
    column_partials[k] = reinterpret_cast<R*>(column_memory[k].get());
  }
  launch(gpu, row_kernel<Op>, grid, op, work, column_partials);
  for (int k = 0; k < Op::kColumnSums; ++k) {
    if (column_partials[k]) sums.add(gpu, k, column_partials[k], plan.blocks);
  }
}

// With one group. Each of the column sums' `totals` is a dense vector, or absent.
template <RowOperation Op>
void for_each_row(Gpu gpu, const Loop& rows, const Op& op,
                  const ForColumnSums<Buffer, Op>& totals = {}) {
  [[maybe_unused]] const int64_t size[] = {rows.axes[0].size}, stride[] = {1};
  GroupTotals<sizeof(totals) / sizeof(Buffer)> sums{size};
  for (int k = 0; k < Op::kColumnSums; ++k) sums.totals[k] = {totals[k], size, stride};
  for_each_row(gpu, rows, op, sums);
}

// Calls visit<A, B, kWidth>() with the types of two dtypes and the widest pack, or else with the
// type of the arithmetic and single elements. Without kMixed, packs need the same two.
template <bool kMixed, class Visitor>
void visit_row_types(const Loop& rows, DType first, DType second, Visitor&& visit) {
  if (first == DType::kFloat64) return visit.template operator()<double, double, 1>();
  const bool has_kernel = first == second || (kMixed && is_half(first) != is_half(second));
  const int width = is_half(first) && is_half(second) ? 8 : 4;
  if (!has_kernel || !packs_into(rows, width)) return visit.template operator()<float, float, 1>();

  using Packed = Types<Half, BFloat16, float>;
  visit_dtype(Packed{}, first, [&]<class A>() {
    visit_dtype(Packed{}, second, [&]<class B>() {
      if constexpr (std::is_same_v<A, B> || (kMixed && sizeof(A) != sizeof(B))) {
        visit.template operator()<A, B, kPackBytes / std::max(sizeof(A), sizeof(B))>();
      }
    });
  });
}

}  // namespace fused_ops::cuda
