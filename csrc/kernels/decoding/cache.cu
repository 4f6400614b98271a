// Writes a token's keys and values into their caches, in one launch.
#include "api/decoding.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"

namespace fused_ops {
namespace cuda {

constexpr int kAppendThreads = 128;

// Sizes and strides count packs.
struct Appended {
  uint4 *cache, *token;
  Array<int64_t, 3> cache_strides, token_strides;
  int64_t heads, width, capacity, count;

  explicit Appended(const CacheAndToken& given)
      : cache(reinterpret_cast<uint4*>(given.cache.buffer.data)),
        token(reinterpret_cast<uint4*>(given.token.buffer.data)) {
    const int elements = kPackBytes / given.cache.buffer.element_size;
    for (int k = 0; k < 3; ++k) {
      cache_strides[k] = given.cache.strides[k] / elements;
      token_strides[k] = given.token.strides[k] / elements;
    }
    const ShapeRef sizes = given.cache.sizes;
    heads = sizes[1], capacity = sizes[2], width = sizes[3] / elements;
    count = sizes[0] * heads * width;
  }
};

__global__ void append_kernel(const __grid_constant__ Array<Appended, 2> both, int64_t* position) {
  const Appended& work = both[blockIdx.y];
  const int64_t index = int64_t(blockIdx.x) * kAppendThreads + threadIdx.x;
  const int64_t pack = index % work.width, row = index / work.width;
  const int64_t head = row % work.heads, batch = row / work.heads;
  await_earlier_kernels();
  if (index >= work.count) return;
  const int64_t place = *position;
  const uint4 bits =
      work.token[batch * work.token_strides[0] + head * work.token_strides[1] + pack];
  if (place < 0 || place >= work.capacity) return;
  const auto& strides = work.cache_strides;
  work.cache[batch * strides[0] + head * strides[1] + place * strides[2] + pack] = bits;
}

}  // namespace cuda

void append_token(Gpu gpu, const CacheAndToken& keys, const CacheAndToken& values,
                  Buffer position) {
  using namespace cuda;
  const Array<Appended, 2> both{Appended(keys), Appended(values)};
  const uint32_t blocks = ceil_div(std::max(both[0].count, both[1].count), kAppendThreads);
  launch(gpu, append_kernel, {dim3(blocks, 2), kAppendThreads}, both,
         reinterpret_cast<int64_t*>(position.data));
}

}  // namespace fused_ops
