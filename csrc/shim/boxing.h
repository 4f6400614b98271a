// Adapts a C++ function to the dispatcher's stack of values. TORCH_BOX would do the same for
// torch's own Tensor class, but the headers of torch 2.11 to 2.13 leak every str argument.
#pragma once

#include <string_view>
#include <tuple>

#include "shim/tensor.h"

struct StringOpaque;

namespace fused_ops {

using Text = std::string_view;
using OptionalInts = std::optional<Shape>;

namespace boxing {

using Slot = uint64_t;
using Kernel = void (*)(Slot* stack, uint64_t argument_count, uint64_t result_count);

// Owns one argument, so that none leaks when reading another throws. T is a bool, an int64_t, a
// double, an optional one or a list of those, an optional ScalarType, or one of the types below.
template <class T>
struct Argument {
  T value;

  explicit Argument(Slot slot);
  T take() { return value; }
};

template <>
Argument<std::optional<ScalarType>>::Argument(Slot slot);

template <>
struct Argument<Tensor> {
  TensorHandle handle;

  explicit Argument(Slot slot);
  Tensor take();
};

template <>
struct Argument<OptionalTensor> {
  TensorHandle handle;

  explicit Argument(Slot slot);
  OptionalTensor take();
};

// Of tensors, or of optional ones.
template <class Item>
struct ListArgument {
  std::vector<Argument<Item>> items;

  explicit ListArgument(Slot slot);
  std::vector<Item> take();
};

template <>
struct Argument<Tensors> : ListArgument<Tensor> {
  using ListArgument::ListArgument;
};

template <>
struct Argument<OptionalTensors> : ListArgument<OptionalTensor> {
  using ListArgument::ListArgument;
};

template <>
struct Argument<Text> {
  struct Release {
    void operator()(StringOpaque* string) const;
  };
  std::unique_ptr<StringOpaque, Release> handle;

  explicit Argument(Slot slot);
  Text take();
};

template <>
struct Argument<std::optional<Text>> {
  std::optional<Argument<Text>> text;

  explicit Argument(Slot slot);
  std::optional<Text> take() { return text ? std::optional(text->take()) : std::nullopt; }
};

template <>
Argument<OptionalInts>::Argument(Slot slot);

void put(Slot* stack, Tensor result);
void put(Slot* stack, Tensors results);
void put(Slot* stack, const std::string& result);
void put(Slot* stack, bool result);

template <class... Results>
void put(Slot* stack, std::tuple<Results...> results) {
  std::apply([&](auto&... result) { (put(stack++, std::move(result)), ...); }, results);
}

template <class Result, class... Parameters>
void call(Result (*function)(Parameters...), Slot* stack) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    [[maybe_unused]] std::tuple<Argument<Parameters>...> arguments{stack[kIndex]...};
    put(stack, function(std::get<kIndex>(arguments).take()...));
  }(std::index_sequence_for<Parameters...>{});
}

}  // namespace boxing

template <auto function>
void boxed(boxing::Slot* stack, uint64_t /*argument_count*/, uint64_t /*result_count*/) {
  boxing::call(function, stack);
}

}  // namespace fused_ops
