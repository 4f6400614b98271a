// Attention of a few queries to many keys, which is bound by reading the keys and values once.
//
// A block takes up to 8 queries that share their keys. Its warps take tiles of 16 keys in turns,
// straight into the tensor cores' registers, and each keeps a running softmax. Where that gives too
// few blocks to fill the GPU, several *splits* share the keys, and a second launch joins them.
#include <algorithm>

#include "api/decoding.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/mma.cuh"
#include "math/primitives.h"

namespace fused_ops {
namespace cuda {

constexpr int kTileKeys = 2 * kGroupRows, kBlockQueries = kGroupRows;
constexpr int kMostSplits = 64, kBlocksForMultiprocessor = 3;

// The widest heads would not fit 8 warps' results into shared memory.
__host__ __device__ constexpr int attention_warps(int steps) { return steps > 4 ? 4 : 8; }

template <class T>
struct ByHead {
  T* data;
  Array<int64_t, 4> strides{};

  explicit ByHead(const View& view) : data(reinterpret_cast<T*>(view.buffer.data)) {
    if (data) std::ranges::copy(view.strides, strides.items);
  }

  __device__ int64_t offset(int batch, int head, int token) const {
    return batch * strides[0] + head * strides[1] + token * strides[2];
  }
};

// A softmax over some of the keys. Its weights are exp(score - largest), and `total` is their sum.
struct PartialSoftmax {
  float largest, total;
};

template <class T>
struct AttentionWork {
  ByHead<T> queries, keys, values, mask;
  T* result;
  bool mask_has_flags;
  int key_heads, heads_in_group, tokens;  // `tokens` counts the queries of one head.
  int length, key_width, value_width;
  float scale;
  int query_tiles, splits;
  PartialSoftmax* softmaxes;  // These two are by query and split, if there are several splits.
  float* weighted_sums;
};

// exp(value - largest). A hidden key has no weight, even if all keys so far are hidden.
__device__ __forceinline__ float weight_of(float value, float largest) {
  return value == -INFINITY ? 0 : math::exp_nonpositive(value - largest);
}

// Joins the parts of one feature. `sum` becomes its weighted sum over all their keys.
template <class Softmaxes, class Sums>
__device__ __forceinline__ PartialSoftmax join(int count, Softmaxes softmax_of, Sums sum_of,
                                               float& sum) {
  PartialSoftmax all{-INFINITY, 0};
#pragma unroll 8
  for (int k = 0; k < count; ++k) all.largest = math::at_least(softmax_of(k).largest, all.largest);
  sum = 0;
#pragma unroll 8
  for (int k = 0; k < count; ++k) {
    const float weight = weight_of(softmax_of(k).largest, all.largest);
    all.total += weight * softmax_of(k).total;
    sum += weight * sum_of(k);
  }
  return all;
}

// As in PyTorch, a query from which all keys are hidden gets zeros.
template <class T>
__device__ __forceinline__ void store_mean(T* address, float sum, float total) {
  store_pack<1>(address, [&](int) { return total == 0 ? 0 : sum / total; });
}

// A step is 32 features. In a tile's four scores, a lane has two keys, each with two queries.
template <class T, int kSteps>
__global__ void __launch_bounds__(attention_warps(kSteps) * kWarpSize, kSteps > 2 ? 1 : 2)
    attention_kernel(const __grid_constant__ AttentionWork<T> work) {
  constexpr int kWarps = attention_warps(kSteps);
  const int warp = threadIdx.x / kWarpSize;
  const int shared_head = blockIdx.x / work.query_tiles;  // It counts through the batch.
  const int batch = shared_head / work.key_heads, key_head = shared_head % work.key_heads;
  const int first_query = blockIdx.x % work.query_tiles * kBlockQueries;
  const int query_count = work.heads_in_group * work.tokens;
  const auto offset_of_query = [&](const ByHead<T>& tensor, int query) {
    query = min(first_query + query, query_count - 1);  // Spare places repeat the last query.
    return tensor.offset(batch, key_head * work.heads_in_group + query / work.tokens,
                         query % work.tokens);
  };
  const int64_t mask_rows[2] = {offset_of_query(work.mask, 2 * lane_in_row()),
                                offset_of_query(work.mask, 2 * lane_in_row() + 1)};
  const auto load_mask = [&](int first_key) {
    Array<float, 4> terms;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key + i / 2 * kGroupRows + loaded_row();
      const int64_t offset = mask_rows[i % 2] + key * work.mask.strides[3];
      if (key >= work.length) {
        terms[i] = -INFINITY;
      } else if (!work.mask.data) {
        terms[i] = 0;
      } else if (work.mask_has_flags) {
        terms[i] = reinterpret_cast<uint8_t*>(work.mask.data)[offset] ? 0 : -INFINITY;
      } else {
        terms[i] = load_pack<1>(work.mask.data + offset).get(0);
      }
    }
    return terms;
  };
  // Calls use(group, step, address) for this lane's packs of a tile.
  const auto for_each_pack = [&](const ByHead<T>& tensor, int width, int first_key, auto use) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int key = first_key + i / kSteps * kGroupRows + loaded_row();
      const int feature = i % kSteps * kWarpTerms + lane_in_row() * kPackTerms;
      if (key < work.length && feature < width) {
        use(i / kSteps, i % kSteps, tensor.data + tensor.offset(batch, key_head, key) + feature);
      }
    }
  };
  using Tile = Array<Array<Terms<T>, kSteps>, 2>;
  const auto load_tile = [&](const ByHead<T>& tensor, int width, int first_key) {
    Tile tile{};
    for_each_pack(tensor, width, first_key,
                  [&](int group, int step, T* address) { tile[group][step] = load_once(address); });
    return tile;
  };

  const int key_step = work.splits * kWarps * kTileKeys;
  int first_key = (blockIdx.y * kWarps + warp) * kTileKeys;
  const auto prefetch = [](int, int, T* address) { prefetch_before_waiting(address); };
  for_each_pack(work.keys, work.key_width, first_key, prefetch);
  for_each_pack(work.values, work.value_width, first_key, prefetch);
  await_earlier_kernels();

  Array<Terms<T>, kSteps> query{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int feature = step * kWarpTerms + lane_in_row() * kPackTerms;
    const T* const row = work.queries.data + offset_of_query(work.queries, loaded_row());
    if (feature < work.key_width) query[step] = load_pack<kPackTerms>(row + feature);
  }

  PartialSoftmax softmax[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
  Array<Array<float, 4>, 2 * kSteps> sums{};  // Each has two features, with two queries each.
  Array<float, 4> next_mask = load_mask(first_key);
  FUSED_OPS_NO_UNROLL
  for (; first_key < work.length; first_key += key_step) {
    const Array<float, 4> mask = next_mask;
    next_mask = load_mask(first_key + key_step);
    bool is_hidden = true;
#pragma unroll
    for (int i = 0; i < 4; ++i) is_hidden &= mask[i] == -INFINITY;
    if (__all_sync(~0u, is_hidden)) continue;

    // The widest heads' keys and values would not fit the registers together.
    constexpr bool kLoadsValuesEarly = kSteps <= 4;
    const Tile keys = load_tile(work.keys, work.key_width, first_key);
    Tile values;
    if (kLoadsValuesEarly) values = load_tile(work.values, work.value_width, first_key);
    Array<float, 4> scores{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply<T>(scores, keys[0][step], keys[1][step], query[step]);
    }
    if (!kLoadsValuesEarly) values = load_tile(work.values, work.value_width, first_key);

    float shrink[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float &first = scores[q], &second = scores[2 + q];
      first = first * work.scale + mask[q], second = second * work.scale + mask[2 + q];
      float largest = fmaxf(softmax[q].largest, fmaxf(first, second));
#pragma unroll
      for (int bit = kLanesInRow; bit < kWarpSize; bit *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
      }
      shrink[q] = weight_of(softmax[q].largest, largest);
      first = weight_of(first, largest), second = weight_of(second, largest);
      softmax[q] = {largest, softmax[q].total * shrink[q] + first + second};
    }
    const Array<uint32_t, 2> weights{transposed(pack_halves<T>(scores[0], scores[1])),
                                     transposed(pack_halves<T>(scores[2], scores[3]))};
#pragma unroll
    for (int k = 0; k < 2 * kSteps; ++k) {
      const auto word = [&](int i) { return values[i / 2][k / 2].words[k % 2 * 2 + i % 2]; };
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[k][i] *= shrink[i % 2];
      mma<T>(sums[k],
             {transposed(word(0)), transposed(word(1)), transposed(word(2)), transposed(word(3))},
             weights);
    }
  }

  constexpr int kWidth = kSteps * kWarpTerms;
  __shared__ PartialSoftmax softmaxes[kWarps][kBlockQueries];
  __shared__ float weighted_sums[kWarps][kBlockQueries][kWidth + 1];
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const int own = 2 * lane_in_row() + q;
#pragma unroll
    for (int bit = kLanesInRow; bit < kWarpSize; bit *= 2) {
      softmax[q].total += __shfl_xor_sync(~0u, softmax[q].total, bit);
    }
    if (loaded_row() == 0) softmaxes[warp][own] = softmax[q];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int feature = i / 4 * kWarpTerms + transposed_column<4>(i % 4);
      weighted_sums[warp][own][feature] = sums[i / 2][i % 2 * 2 + q];
    }
  }
  __syncthreads();

  const int own_queries = min(kBlockQueries, query_count - first_query);
  for (int i = threadIdx.x; i < own_queries * kWidth; i += blockDim.x) {
    const int own = i / kWidth, feature = i % kWidth;
    if (feature >= work.value_width) continue;
    float sum;
    const PartialSoftmax all = join(
        kWarps, [&](int w) { return softmaxes[w][own]; },
        [&](int w) { return weighted_sums[w][own][feature]; }, sum);
    const int64_t row = int64_t(shared_head) * query_count + first_query + own;
    if (work.splits == 1) {
      store_mean(work.result + row * work.value_width + feature, sum, all.total);
    } else {
      const int64_t part = row * work.splits + blockIdx.y;
      if (feature == 0) work.softmaxes[part] = all;
      work.weighted_sums[part * work.value_width + feature] = sum;
    }
  }
}

// A block for each query, and a thread for each feature.
template <class T>
__global__ void join_splits_kernel(const __grid_constant__ AttentionWork<T> work) {
  const int64_t row = blockIdx.x, first = row * work.splits;
  await_earlier_kernels();
  float sum;
  const PartialSoftmax all = join(
      work.splits, [&](int split) { return work.softmaxes[first + split]; },
      [&](int split) { return work.weighted_sums[(first + split) * blockDim.x + threadIdx.x]; },
      sum);
  store_mean(work.result + row * blockDim.x + threadIdx.x, sum, all.total);
}

template <class T, int kSteps>
void run_attention(Gpu gpu, const FewQueries& given) {
  const ShapeRef queries = given.queries.sizes, values = given.values.sizes;
  const int heads_in_group = queries[1] / values[1], warps = attention_warps(kSteps);
  const int query_tiles = ceil_div(heads_in_group * queries[2], kBlockQueries);
  const int64_t blocks = values[0] * values[1] * query_tiles;
  // A split is worth the second launch only if its warps get several tiles.
  const int64_t wanted =
      kBlocksForMultiprocessor * device_info(gpu.device).multiprocessors / blocks;
  const int64_t worthwhile = values[2] / (2 * warps * kTileKeys);
  AttentionWork<T> work{.queries = ByHead<T>(given.queries),
                        .keys = ByHead<T>(given.keys),
                        .values = ByHead<T>(given.values),
                        .mask = ByHead<T>(given.mask),
                        .result = reinterpret_cast<T*>(given.result.buffer.data),
                        .mask_has_flags = given.mask.buffer.dtype == DType::kBool,
                        .key_heads = int(values[1]),
                        .heads_in_group = heads_in_group,
                        .tokens = int(queries[2]),
                        .length = int(values[2]),
                        .key_width = int(queries[3]),
                        .value_width = int(values[3]),
                        .scale = float(given.scale),
                        .query_tiles = query_tiles,
                        .splits = std::clamp<int>(std::min(wanted, worthwhile), 1, kMostSplits)};
  const int64_t rows = element_count(queries.first(3)), parts = rows * work.splits;
  std::shared_ptr<char> memory;
  if (work.splits > 1) {
    memory = gpu.allocate(gpu.device, parts * (sizeof(PartialSoftmax) + values[3] * sizeof(float)));
    work.softmaxes = reinterpret_cast<PartialSoftmax*>(memory.get());
    work.weighted_sums = reinterpret_cast<float*>(work.softmaxes + parts);
  }
  launch(gpu, attention_kernel<T, kSteps>, {dim3(blocks, work.splits), dim3(warps * kWarpSize)},
         work);
  if (work.splits > 1) launch(gpu, join_splits_kernel<T>, {dim3(rows), dim3(values[3])}, work);
}

}  // namespace cuda

void attend(Gpu gpu, const FewQueries& given) {
  const int64_t width = std::max(given.keys.sizes[3], given.values.sizes[3]);
  visit_dtype(Types<Half, BFloat16>{}, given.queries.buffer.dtype, [&]<class T>() {
    if (width <= 64) return cuda::run_attention<T, 2>(gpu, given);
    if (width <= 128) return cuda::run_attention<T, 4>(gpu, given);
    cuda::run_attention<T, kWidestHead / cuda::kWarpTerms>(gpu, given);
  });
}

}  // namespace fused_ops
