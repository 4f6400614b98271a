#include "shim/boxing.h"

#include "shim/c_interface.h"

namespace fused_ops::boxing {
namespace {

bool is_defined(const TensorHandle& handle) {
  bool defined = false;
  if (handle) check(aoti_torch_is_defined(handle.get(), &defined));
  return defined;
}

}  // namespace

template <class T>
Argument<T>::Argument(Slot slot) : value(stable::to<T>(slot)) {}

template struct Argument<bool>;
template struct Argument<int64_t>;
template struct Argument<double>;
template struct Argument<std::optional<bool>>;
template struct Argument<std::optional<int64_t>>;
template struct Argument<std::optional<double>>;
template struct Argument<std::vector<int64_t>>;
template struct Argument<std::vector<double>>;

template <>
Argument<std::optional<ScalarType>>::Argument(Slot slot) {
  if (const auto code = stable::to<std::optional<int32_t>>(slot)) value = ScalarType{*code};
}

template <>
Argument<OptionalInts>::Argument(Slot slot) {
  if (const auto list = stable::to<std::optional<std::vector<int64_t>>>(slot)) {
    value.emplace(list->begin(), list->end());
  }
}

Argument<Tensor>::Argument(Slot slot) : handle(stable::to<AtenTensorHandle>(slot)) {}

Tensor Argument<Tensor>::take() {
  if (!is_defined(handle)) throw std::invalid_argument("fused_ops: got None in place of a tensor");
  return Tensor(handle.release());
}

Argument<OptionalTensor>::Argument(Slot slot)
    : handle(stable::to<std::optional<AtenTensorHandle>>(slot).value_or(nullptr)) {}

OptionalTensor Argument<OptionalTensor>::take() {
  return is_defined(handle) ? OptionalTensor(handle.release()) : std::nullopt;
}

template <class Item>
ListArgument<Item>::ListArgument(Slot slot) {
  for (const Slot item : stable::to<std::vector<Slot>>(slot)) items.emplace_back(item);
}

template <class Item>
std::vector<Item> ListArgument<Item>::take() {
  std::vector<Item> taken;
  taken.reserve(items.size());
  for (Argument<Item>& item : items) taken.push_back(item.take());
  return taken;
}

template struct ListArgument<Tensor>;
template struct ListArgument<OptionalTensor>;

Argument<Text>::Argument(Slot slot) : handle(stable::to<StringHandle>(slot)) {}

void Argument<Text>::Release::operator()(StringHandle string) const { torch_delete_string(string); }

Argument<std::optional<Text>>::Argument(Slot slot) {
  if (const auto inner = stable::to<std::optional<Slot>>(slot)) text.emplace(*inner);
}

Text Argument<Text>::take() {
  const char* text = "";
  size_t length = 0;
  torch_string_c_str(handle.get(), &text);
  torch_string_length(handle.get(), &length);
  return {text, length};
}

void put(Slot* stack, Tensor result) { *stack = stable::from(std::move(result).release()); }

void put(Slot* stack, Tensors results) {
  std::vector<AtenTensorHandle> handles;
  for (Tensor& result : results) handles.push_back(std::move(result).release());
  *stack = stable::from(handles);
}

void put(Slot* stack, const std::string& result) { *stack = stable::from(result); }

void put(Slot* stack, bool result) { *stack = stable::from(result); }

}  // namespace fused_ops::boxing
