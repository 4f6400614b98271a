// Adapts a C++ function to the dispatcher's stack of values. TORCH_BOX would do the same for
// torch's own Tensor class, but the headers of torch 2.11 to 2.13 leak every str argument.
#pragma once

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "ops/torch_compat.h"

namespace fused_ops::boxing {

namespace stable = torch::stable::detail;

// Owns one argument, so that none leaks when reading another throws.
template <class T>
struct Argument {
  T value;

  explicit Argument(StableIValue slot) : value(stable::to<T>(slot)) {}
  T take() { return value; }
};

template <>
struct Argument<Tensor> {
  std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)> handle;

  explicit Argument(StableIValue slot)
      : handle(stable::to<AtenTensorHandle>(slot), aoti_torch_delete_tensor_object) {}

  bool is_defined() const {
    bool defined = false;
    aoti_torch_is_defined(handle.get(), &defined);
    return defined;
  }

  Tensor take() {
    if (!is_defined()) throw std::invalid_argument("fused_ops: got None in place of a tensor");
    return Tensor(handle.release());
  }
};

template <>
struct Argument<OptionalTensor> {
  std::optional<Argument<Tensor>> tensor;

  explicit Argument(StableIValue slot) {
    if (const auto handle = stable::to<std::optional<AtenTensorHandle>>(slot)) {
      tensor.emplace(stable::from(*handle));
    }
  }

  OptionalTensor take() {
    return tensor && tensor->is_defined() ? OptionalTensor(tensor->take()) : std::nullopt;
  }
};

template <>
struct Argument<std::string_view> {
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle;

  explicit Argument(StableIValue slot)
      : handle(stable::to<StringHandle>(slot), torch_delete_string) {}

  std::string_view take() {
    const char* text = "";
    size_t length = 0;
    torch_string_c_str(handle.get(), &text);
    torch_string_length(handle.get(), &length);
    return {text, length};
  }
};

inline void put(StableIValue* stack, Tensor result) {
  *stack = stable::from(std::move(result).release());
}

inline void put(StableIValue* stack, const std::string& result) { *stack = stable::from(result); }

template <class... Results>
void put(StableIValue* stack, std::tuple<Results...> results) {
  std::apply([&](auto&... result) { (put(stack++, std::move(result)), ...); }, results);
}

template <class Result, class... Parameters>
void call(Result (*function)(Parameters...), StableIValue* stack) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    [[maybe_unused]] std::tuple<Argument<Parameters>...> arguments{stack[kIndex]...};
    put(stack, function(std::get<kIndex>(arguments).take()...));
  }(std::index_sequence_for<Parameters...>{});
}

template <auto function>
void boxed(StableIValue* stack, uint64_t /*argument_count*/, uint64_t /*result_count*/) {
  call(function, stack);
}

}  // namespace fused_ops::boxing
