// Private operators for the graph of a decoding step. Where a kernel does not suit the tensors, its
// operator says so and does nothing, and the caller runs PyTorch's own.
#include "api/decoding.h"

#include <algorithm>

#include "ops/common/matrices.h"
#include "shim/device.h"
#include "shim/library.h"

namespace fused_ops::ops {
namespace {

constexpr int kPackBytes = 16;
// Beyond this many queries for one head of keys, reading the keys again costs more than it saves.
constexpr int64_t kMostQueries = 32;

// Whether it has four dimensions, the dtype and device of `model`, and rows of whole packs.
bool is_packed_like(const Tensor& tensor, const Tensor& model) {
  const auto [buffer, sizes, strides] = tensor.view();
  if (tensor.rank() != 4 || tensor.numel() == 0 || !is_floating(tensor.dtype())) return false;
  const auto is_whole = [size = buffer.element_size](int64_t count) {
    return count * size % kPackBytes == 0;
  };
  for (int k = 0; k < 3; ++k) {
    if (sizes[k] >= 1 << 30 || (sizes[k] > 1 && !is_whole(strides[k]))) return false;
  }
  return tensor.dtype() == model.dtype() && tensor.device() == model.device() && strides[3] == 1 &&
         is_whole(sizes[3]) && reinterpret_cast<uintptr_t>(buffer.data) % kPackBytes == 0;
}

bool suits_attention(const Tensor& queries, const Tensor& keys, const Tensor& values) {
  if (!is_half(queries.dtype()) || !info_of(queries.device()).runs_ampere_code) return false;
  for (const Tensor* each : {&queries, &keys, &values}) {
    if (!is_packed_like(*each, queries) || each->sizes()[3] > kWidestHead) return false;
  }
  const ShapeRef q = queries.sizes(), k = keys.sizes();
  return q[0] == k[0] && q[1] % k[1] == 0 && q[3] == k[3] && q[1] / k[1] * q[2] <= kMostQueries &&
         std::ranges::equal(k.first(3), values.sizes().first(3));
}

// The strides that broadcast it to `sizes`, if it is a mask for these queries.
std::optional<Shape> mask_strides(const Tensor& mask, const Tensor& queries, ShapeRef sizes) {
  const bool has_type = mask.dtype() == DType::kBool || mask.dtype() == queries.dtype();
  if (!has_type || mask.device() != queries.device() || mask.rank() > 4) return {};
  Shape strides{0, 0, 0, 0};
  for (int k = 0, place = 4 - mask.rank(); k < mask.rank(); ++k, ++place) {
    if (mask.sizes()[k] == 1) continue;
    if (mask.sizes()[k] != sizes[place]) return {};
    strides[place] = mask.view().strides[k];
  }
  return strides;
}

// The result of scaled_dot_product_attention with enable_gqa, or an empty list.
Tensors few_queries_attention(Tensor queries, Tensor keys, Tensor values, OptionalTensor mask,
                              double scale) {
  Tensors results;
  if (!suits_attention(queries, keys, values)) return results;
  const ShapeRef q = queries.sizes();
  const Shape scores{q[0], q[1], q[2], keys.sizes()[2]};
  const std::optional<Shape> strides = mask ? mask_strides(*mask, queries, scores) : Shape{};
  if (!strides) return results;
  const View mask_view = mask ? View{mask->view().buffer, scores, *strides} : View{};
  results.push_back(empty_rows(queries, values.sizes()[3]));
  on_gpu(queries.device(), [&](auto gpu) {
    attend(gpu, {queries.view(), keys.view(), values.view(), mask_view, results[0].view(), scale});
  });
  return results;
}

bool fits_into(const Tensor& token, const Tensor& cache, Device device) {
  if (!is_packed_like(cache, cache) || !is_packed_like(token, cache)) return false;
  const ShapeRef sizes = cache.sizes();
  return cache.device() == device &&
         std::ranges::equal(token.sizes(), Shape{sizes[0], sizes[1], 1, sizes[3]});
}

// Whether it wrote them. A position outside the caches writes nothing.
bool append_to_cache(Tensor keys, Tensor values, Tensor new_keys, Tensor new_values,
                     Tensor position) {
  const Device device = position.device();
  if (device.is_cpu() || position.dtype() != DType::kInt64 || position.numel() != 1 ||
      !fits_into(new_keys, keys, device) || !fits_into(new_values, values, device)) {
    return false;
  }
  on_gpu(device, [&](auto gpu) {
    append_token(gpu, {keys.view(), new_keys.view()}, {values.view(), new_values.view()},
                 position.view().buffer);
  });
  return true;
}

constexpr Binding kBindings[] = {
    {"_few_queries_attention(Tensor queries, Tensor keys, Tensor values, Tensor? mask, "
     "float scale) -> Tensor[]",
     boxed<few_queries_attention>},
    {"_append_to_cache(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values, "
     "Tensor position) -> bool",
     boxed<append_to_cache>},
};

}  // namespace

extern constinit const Family kDecoding = kBindings;

}  // namespace fused_ops::ops
