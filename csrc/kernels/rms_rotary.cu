// A few lanes of a warp share a head. Each thread holds two packs of features in which every
// feature has its partner, for a few heads that use the same row of the tables.
#include "api/partials.h"
#include "api/rotations.h"
#include "core/row_plan.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/row.cuh"
#include "kernels/rotations.cuh"
#include "math/norms.h"

namespace fused_ops {
namespace cuda {

constexpr int kHeadOperands = 5;
namespace {

constexpr int kThreads = 128, kWidth = 8, kInThread = 2 * kWidth;
constexpr int kResidentBackwardBlocks = 3;  // On one multiprocessor, for their registers.

using Values = TwoPacks<float, kWidth>;

// As many heads as keep 128 bytes of a thread's loads in flight.
template <class T, int kInputs>
constexpr int kHeadsInThread = 128 / (kInputs * kInThread * sizeof(T));

// A unit is the heads that one group of lanes works on at once.
struct HeadWork {
  char* data[kHeadOperands];
  Indexer<uint64_t, kHeadOperands> starts;  // Of the first head, by position.
  Array<int64_t, kHeadOperands> head_strides;
  Divider<uint64_t> by_units_at_position;
  int64_t heads, units_at_position, units;
  int features, width;
  DType table_dtype;
  bool is_per_pair;
  Floats<float> weight;
  float offset;
  math::NormOptions<float> options;
};

// The columns of a thread's two packs. Threads along x share a head.
template <bool kAdjacent>
struct Columns {
  bool exist, turn;
  int first, step;

  __device__ __forceinline__ explicit Columns(const HeadWork& work)
      : exist(threadIdx.x * kInThread < work.features), turn(threadIdx.x * kInThread < work.width) {
    const bool are_halves = turn && !kAdjacent;
    first = threadIdx.x * (are_halves ? kWidth : kInThread);
    step = are_halves ? work.width / 2 : kWidth;
  }

  __device__ __forceinline__ Values load_weight(const HeadWork& work) const {
    Values weight;
#pragma unroll
    for (int i = 0; i < kInThread; ++i) weight[i / kWidth][i % kWidth] = 1;
    if (!exist || !work.weight.data) return weight;
    work.weight.visit([&](auto* elements) {
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        const auto pack = load_pack<kWidth>(elements + first + p * step);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) weight[p][i] = work.offset + pack.get(i);
      }
    });
    return weight;
  }
};

// One thread's part of a unit.
template <class T, int kHeads, bool kAdjacent>
class Heads {
 public:
  using Held = Array<Array<Pack<T, kWidth>, 2>, kHeads>;

  __device__ __forceinline__ Heads(const HeadWork& work, int64_t unit)
      : work_(work), columns_(work) {
    const int64_t position = work.by_units_at_position.divide(unit);
    const int64_t first_head = (unit - position * work.units_at_position) * kHeads;
    starts_ = work.starts.locate(position);
#pragma unroll
    for (int k : {kRotaryX, kRotaryResult, kRotaryGrad}) {
      starts_[k] += first_head * work.head_strides[k] + columns_.first;
    }
    count_ =
        unit < work.units && columns_.exist ? min(work.heads - first_head, int64_t{kHeads}) : 0;
  }

  __device__ __forceinline__ bool exists(int head) const { return head < count_; }
  __device__ __forceinline__ bool turns() const { return columns_.turn && exists(0); }

  // What does not exist is zero, so that every lane can take part in the sums.
  __device__ __forceinline__ Held load(int operand) const {
    Held held{};
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) {
      if (exists(i / 2)) held[i / 2][i % 2] = load_pack<kWidth>(address(operand, i / 2, i % 2));
    }
    return held;
  }

  __device__ __forceinline__ Turner<float, kWidth, kAdjacent> load_tables() const {
    Turner<float, kWidth, kAdjacent> turner{};
    if (!turns()) return turner;
    const bool is_halved = kAdjacent && work_.is_per_pair;
    const int first = columns_.first >> is_halved;
    const int step = work_.is_per_pair && !kAdjacent ? 0 : columns_.step >> is_halved;
    Floats<float>(work_.data[kRotaryCos], work_.table_dtype).visit([&]<class Table>(Table*) {
      const auto load = [&](int k) {
        const Table* row = reinterpret_cast<Table*>(work_.data[k]) + starts_[k];
        return load_table<kAdjacent, kWidth, float>(row + first, step, work_.is_per_pair);
      };
      turner = {load(kRotaryCos), load(kRotarySin)};
    });
    return turner;
  }

  __device__ __forceinline__ void store(int head, const Values& values) const {
    if (!exists(head) || !work_.data[kRotaryResult]) return;
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      store_pack<kWidth>(address(kRotaryResult, head, p), [&](int i) { return values[p][i]; });
    }
  }

 private:
  __device__ __forceinline__ T* address(int operand, int head, int pack) const {
    return reinterpret_cast<T*>(work_.data[operand]) +
           (starts_[operand] + head * work_.head_strides[operand] + pack * columns_.step);
  }

  const HeadWork& work_;
  Columns<kAdjacent> columns_;
  Array<uint64_t, kHeadOperands> starts_;
  int count_;
};

template <class Make>
__device__ __forceinline__ Values make_values(Make make) {
  Values values;
#pragma unroll
  for (int i = 0; i < kInThread; ++i) values[i / kWidth][i % kWidth] = make(i / kWidth, i % kWidth);
  return values;
}

// The sums of terms(pack, i) over a head, in each of its lanes.
template <class Terms>
__device__ __forceinline__ auto sum_over_head(Terms terms) {
  auto sums = terms(0, 0);
#pragma unroll
  for (int i = 1; i < kInThread; ++i) sums = Add{}(sums, terms(i / kWidth, i % kWidth));
  return combine_lanes(sums, 1, blockDim.x, Add{});
}

template <class T, bool kAdjacent>
__global__ __launch_bounds__(kThreads) void rms_rotary_kernel(
    const __grid_constant__ HeadWork work) {
  using Normalizer = math::Normalizer<float, /*kCentred=*/false>;
  constexpr int kHeads = kHeadsInThread<T, 1>;
  const Heads<T, kHeads, kAdjacent> heads(work, int64_t(blockIdx.x) * blockDim.y + threadIdx.y);
  await_earlier_kernels();
  const auto x = heads.load(kRotaryX);
  const auto turner = heads.load_tables();
  const Values weight = Columns<kAdjacent>(work).load_weight(work);
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Normalizer normalizer(
        sum_over_head([&](int p, int i) { return Normalizer::terms(x[h][p].get(i)); }),
        work.options);
    Values result = make_values(
        [&](int p, int i) { return normalizer.normalized(x[h][p].get(i)) * weight[p][i]; });
    if (heads.turns()) result = turner.turned(result);
    heads.store(h, result);
  }
}

// Adds the threads' sums, in a fixed order, into the block's row of `partials`.
template <bool kAdjacent>
__device__ __forceinline__ void store_weight_sums(const HeadWork& work, const Values& sums,
                                                  float* partials) {
  __shared__ float staged[kThreads * kInThread];
  const Columns<kAdjacent> columns(work);
  const int padded = blockDim.x * kInThread;
#pragma unroll
  for (int i = 0; i < kInThread; ++i) {
    const int column = columns.first + i / kWidth * columns.step + i % kWidth;
    staged[threadIdx.y * padded + column] = sums[i / kWidth][i % kWidth];
  }
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < work.features;
       column += kThreads) {
    float total = 0;
    for (int row = 0; row < blockDim.y; ++row) total += staged[row * padded + column];
    partials[int64_t(blockIdx.x) * work.features + column] = total;
  }
}

template <class T, bool kAdjacent>
__global__ __launch_bounds__(kThreads, kResidentBackwardBlocks) void rms_rotary_backward_kernel(
    const __grid_constant__ HeadWork work, float* partials) {
  using Gradient = math::NormGradient<float, /*kCentred=*/false>;
  constexpr int kHeads = kHeadsInThread<T, 2>;
  await_earlier_kernels();
  const Values weight = Columns<kAdjacent>(work).load_weight(work);
  Values weight_sums{};
  FUSED_OPS_NO_UNROLL
  for (int64_t first = int64_t(blockIdx.x) * blockDim.y; first < work.units;
       first += int64_t(gridDim.x) * blockDim.y) {
    const Heads<T, kHeads, kAdjacent> heads(work, first + threadIdx.y);
    const auto x = heads.load(kRotaryX), result_grad = heads.load(kRotaryGrad);
    auto turner = heads.load_tables();
    turner.transpose();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Values grad{widened<float>(result_grad[h][0]), widened<float>(result_grad[h][1])};
      if (heads.turns()) grad = turner.turned(grad);
      const Gradient gradient(sum_over_head([&](int p, int i) {
                                return Gradient::terms(x[h][p].get(i), grad[p][i] * weight[p][i]);
                              }),
                              work.options);
      if (!heads.exists(h)) continue;  // With an eps of zero, its terms would be NaN.
      heads.store(h, make_values([&](int p, int i) {
                    const float normalized = gradient.normalized(x[h][p].get(i));
                    weight_sums[p][i] += grad[p][i] * normalized;
                    return gradient.input_grad(normalized, grad[p][i] * weight[p][i]);
                  }));
    }
  }
  if (partials) store_weight_sums<kAdjacent>(work, weight_sums, partials);
}

bool has_kernel(const Loop& rows, const Rotation& rotation) {
  const int64_t features = rows.axes[0].size;
  return rows.operands[kRotaryX].dtype != DType::kFloat64 && features % kInThread == 0 &&
         features <= kWarpSize * kInThread && rotation.width % kInThread == 0 &&
         rows.axes.size() <= 1 + kMaxIndexedAxes && aligns_to(rows, kWidth);
}

HeadWork plan_heads(const Loop& rows, const Norm& norm, const Rotation& rotation, int in_thread) {
  Axes positions(rows.axes.begin() + 1, rows.axes.end());
  Axis heads{1, {}};
  const auto shared = std::ranges::find_if(positions, [](const Axis& axis) {
    return axis.strides[kRotaryCos] == 0 && axis.strides[kRotarySin] == 0;
  });
  if (shared != positions.end()) std::swap(heads, *shared);
  simplify(positions);
  const int64_t units_at_position = ceil_div(heads.size, in_thread);
  HeadWork work{.starts = {positions, 1},
                .by_units_at_position = Divider<uint64_t>(units_at_position),
                .heads = heads.size,
                .units_at_position = units_at_position,
                .units = units_at_position * element_count(positions),
                .features = int(rows.axes[0].size),
                .width = int(rotation.width),
                .table_dtype = rows.operands[kRotaryCos].dtype,
                .is_per_pair = rotation.is_per_pair,
                .weight = norm.weight,
                .offset = float(norm.offset),
                .options = {norm.eps, rows.axes[0].size}};
  for (int k = 0; k < kHeadOperands; ++k) {
    work.data[k] = rows.operands[k].data;
    work.head_strides[k] = heads.strides[k];
  }
  return work;
}

dim3 block_for(const HeadWork& work) {
  const uint32_t lanes = std::bit_ceil<uint32_t>(work.features / kInThread);
  return {lanes, kThreads / lanes};
}

}  // namespace
}  // namespace cuda

bool rms_rotary_forward(Gpu gpu, const Loop& rows, const Norm& norm, const Rotation& rotation) {
  using namespace cuda;
  if (!has_kernel(rows, rotation)) return false;
  visit_dtype(Types<Half, BFloat16, float>{}, rows.operands[kRotaryX].dtype, [&]<class T>() {
    const HeadWork work = plan_heads(rows, norm, rotation, kHeadsInThread<T, 1>);
    const dim3 block = block_for(work);
    launch(gpu, rotation.is_adjacent ? rms_rotary_kernel<T, true> : rms_rotary_kernel<T, false>,
           {dim3(ceil_div(work.units, block.y)), block}, work);
  });
  return true;
}

bool rms_rotary_backward(Gpu gpu, const Loop& rows, const Norm& norm, const Rotation& rotation,
                         Buffer weight_grad) {
  using namespace cuda;
  if (!has_kernel(rows, rotation)) return false;
  visit_dtype(Types<Half, BFloat16, float>{}, rows.operands[kRotaryX].dtype, [&]<class T>() {
    constexpr int kHeads = kHeadsInThread<T, 2>;
    const HeadWork work = plan_heads(rows, norm, rotation, kHeads);
    const dim3 block = block_for(work);
    // Each block leaves a row of partial sums, so there are only as many as fill the GPU.
    const int64_t most = ceil_div(work.units, block.y);
    const int64_t wave = device_info(gpu.device).multiprocessors * kResidentBackwardBlocks;
    const int64_t blocks = std::min(most, wave * ceil_div(most * kHeads, wave * kMostRowsInTurn));
    std::shared_ptr<char> memory;
    if (weight_grad.data) memory = gpu.allocate(gpu.device, blocks * work.features * sizeof(float));
    float* const partials = reinterpret_cast<float*>(memory.get());
    const auto kernel = rotation.is_adjacent ? rms_rotary_backward_kernel<T, true>
                                             : rms_rotary_backward_kernel<T, false>;
    launch(gpu, kernel, {dim3(blocks), block}, work, partials);
    if (partials) add_partial_rows(gpu, partials, blocks, work.features, weight_grad);
  });
  return true;
}

}  // namespace fused_ops
