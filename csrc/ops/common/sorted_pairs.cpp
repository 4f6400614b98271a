#include "ops/common/sorted_pairs.h"

#include "shim/device.h"

namespace fused_ops {
namespace {

Tensor layer_of(const Tensor& stack, int64_t layer) {
  const auto [buffer, sizes, strides] = stack.view();
  return stack.alias(sizes.subspan(1), strides.subspan(1), layer * strides[0]);
}

Tensor slice_rows(const Tensor& matrix, int64_t first, int64_t end) {
  const auto [buffer, sizes, strides] = matrix.view();
  return matrix.alias(Shape{end - first, sizes[1]}, strides, first * strides[0]);
}

}  // namespace

Tensor transposed_layers(const Tensor& stack) {
  const auto [buffer, sizes, strides] = stack.view();
  return stack.alias(Shape{sizes[0], sizes[2], sizes[1]},
                     Shape{strides[0], strides[2], strides[1]});
}

Tensor with_spare_rows(const Tensor& model, int64_t pairs, int64_t columns) {
  return Tensor::empty(Shape{kSpareRows + pairs, columns}, model.scalar_type(), model.device());
}

Tensor without_spare_rows(const Tensor& memory) {
  return slice_rows(memory, kSpareRows, memory.sizes()[0]);
}

SortedPairs::SortedPairs(const Checks& checks, const Tensor& index, int64_t experts,
                         ExpertsPlan plan)
    : path_(plan.path),
      routing_{int32_t(index.sizes()[0]), int32_t(index.sizes()[1]), int32_t(experts),
               plan.tile_rows()},
      memory_(
          Tensor::empty(Shape{routing_.words()}, ScalarType::of(DType::kInt32), index.device())) {
  routing_.place_at(reinterpret_cast<int32_t*>(memory_.view().buffer.data));
  on_gpu(index.device(), [&](auto gpu) {
    if (path_ != ExpertsPath::kEach || !cuda::is_capturing(gpu.stream)) return;
    checks.fail<std::runtime_error>(
        "a CUDA graph cannot hold this call, in which the host waits "
        "for the routing. To do without that, ",
        plan.obstacle);
  });
  on_device(index.device(), [&](auto backend) { route(backend, index.view().buffer, routing_); });
  if (path_ != ExpertsPath::kEach) return;
  const Tensor ends = this->ends().to(DType::kInt32, Device::cpu());
  const auto* first = reinterpret_cast<const int32_t*>(ends.view().buffer.data);
  starts_.assign(1, 0);
  starts_.insert(starts_.end(), first, first + experts);
}

Tensor SortedPairs::ends() const {
  const auto* first = reinterpret_cast<const int32_t*>(memory_.view().buffer.data);
  return memory_.alias(Shape{routing_.experts}, Shape{1}, routing_.starts + 1 - first);
}

Tensor SortedPairs::rows_of(int expert, const Tensor& sorted) const {
  return slice_rows(sorted, starts_[expert], starts_[expert + 1]);
}

Tensor SortedPairs::empty(const Tensor& model, int64_t columns) const {
  if (path_ == ExpertsPath::kHopper) {
    return without_spare_rows(with_spare_rows(model, routing_.pairs(), columns));
  }
  return Tensor::empty(Shape{routing_.pairs(), columns}, model.scalar_type(), model.device());
}

void SortedPairs::sum(const PairTerms& terms, Per per, const Tensor& result) const {
  if (result.numel() == 0) return;
  on_device(result.device(),
            [&](auto backend) { sum_pairs(backend, routing_, terms, per, matrix_of(result)); });
}

Tensor SortedPairs::as_input(const Tensor& by_token) const {
  if (path_ == ExpertsPath::kHopper) return by_token.detached();
  Tensor sorted = empty(by_token, by_token.sizes()[1]);
  sum({matrix_of(by_token), Per::kToken}, Per::kRow, sorted);
  return sorted;
}

Tensor SortedPairs::linear(const Tensor& rows, const Tensor& weight, OptionalTensor memory) const {
  if (path_ == ExpertsPath::kGroupedMm) {
    return aten_grouped_mm(rows, transposed_layers(weight), ends());
  }
  Tensor result = memory ? std::move(*memory) : empty(rows, weight.sizes()[1]);
  if (path_ == ExpertsPath::kEach) {
    const Tensor right = transposed_layers(weight);
    for (int expert = 0; expert < routing_.experts; ++expert) {
      if (starts_[expert] == starts_[expert + 1]) continue;
      aten_mm(rows_of(expert, rows), layer_of(right, expert), rows_of(expert, result));
    }
    return result;
  }
  on_gpu(rows.device(), [&](auto gpu) {
    path_ == ExpertsPath::kFewRows
        ? few_rows_linear(gpu, routing_, matrix_of(rows), stack_of(weight), matrix_of(result))
        : grouped_linear(gpu, routing_, matrix_of(rows), stack_of(weight), matrix_of(result));
  });
  return result;
}

Tensor SortedPairs::weight_gradient(const Tensor& input, const Tensor& sorted,
                                    bool is_column_major) const {
  const Tensor &left = is_column_major ? sorted : input, &right = is_column_major ? input : sorted;
  const Tensor stored =
      path_ == ExpertsPath::kGroupedMm
          ? aten_grouped_mm(transposed(left), right, ends())
          : Tensor::empty(Shape{routing_.experts, left.sizes()[1], right.sizes()[1]},
                          input.scalar_type(), input.device());
  Tensor result = is_column_major ? transposed_layers(stored) : stored.detached();
  if (path_ == ExpertsPath::kEach) {
    for (int expert = 0; expert < routing_.experts; ++expert) {
      aten_mm(transposed(rows_of(expert, left)), rows_of(expert, right), layer_of(stored, expert));
    }
  } else if (path_ == ExpertsPath::kHopper) {
    on_gpu(input.device(), [&](auto gpu) {
      grouped_weight_gradient(gpu, routing_, matrix_of(input), matrix_of(sorted), stack_of(result));
    });
  }
  return result;
}

}  // namespace fused_ops
