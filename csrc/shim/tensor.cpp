#include "shim/tensor.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <cstring>

#include "shim/c_interface.h"

namespace fused_ops {
namespace {

template <class T>
T query(AOTITorchError (*getter)(AtenTensorHandle, T*), AtenTensorHandle tensor) {
  T value;
  check(getter(tensor, &value));
  return value;
}

struct KnownType {
  int32_t code;
  const char* name;
  DType dtype = DType::kOther;
};

std::span<const KnownType> known_types() {
  static const KnownType types[] = {
      {aoti_torch_dtype_float16(), "float16", DType::kFloat16},
      {aoti_torch_dtype_bfloat16(), "bfloat16", DType::kBFloat16},
      {aoti_torch_dtype_float32(), "float32", DType::kFloat32},
      {aoti_torch_dtype_float64(), "float64", DType::kFloat64},
      {aoti_torch_dtype_bool(), "bool", DType::kBool},
      {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_uint16(), "uint16"},
      {aoti_torch_dtype_uint32(), "uint32"},
      {aoti_torch_dtype_uint64(), "uint64"},
      {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},
      {aoti_torch_dtype_int32(), "int32", DType::kInt32},
      {aoti_torch_dtype_int64(), "int64", DType::kInt64},
      {aoti_torch_dtype_complex32(), "complex32"},
      {aoti_torch_dtype_complex64(), "complex64"},
      {aoti_torch_dtype_complex128(), "complex128"},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2fnuz(), "float8_e5m2fnuz"},
      {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz"},
  };
  return types;
}

const KnownType* find_type(ScalarType type) {
  const auto found = std::ranges::find(known_types(), type.code, &KnownType::code);
  return found == known_types().end() ? nullptr : &*found;
}

}  // namespace

ScalarType ScalarType::of(DType dtype) {
  return {std::ranges::find(known_types(), dtype, &KnownType::dtype)->code};
}

DType ScalarType::dtype() const {
  const KnownType* known = find_type(*this);
  return known ? known->dtype : DType::kOther;
}

std::string ScalarType::name() const {
  const KnownType* known = find_type(*this);
  return known ? std::string("torch.") + known->name : "number " + std::to_string(code);
}

Device Device::cpu() { return {aoti_torch_device_type_cpu(), -1}; }

bool Device::is_cpu() const { return type == aoti_torch_device_type_cpu(); }

std::string Device::name() const { return is_cpu() ? "cpu" : "cuda:" + std::to_string(index); }

Tensor::Tensor(AtenTensorHandle handle)
    : handle_(handle),
      type_{query(aoti_torch_get_dtype, handle)},
      device_{query(aoti_torch_get_device_type, handle),
              query(aoti_torch_get_device_index, handle)} {
  if (device_.is_cpu()) device_.index = -1;
  const size_t rank = query(aoti_torch_get_dim, handle);
  // The mutable pointer would make a copy-on-write input copy itself.
  const void* data = query(torch_get_const_data_ptr, handle);
  view_ = {{static_cast<char*>(const_cast<void*>(data)), type_.dtype(),
            static_cast<int>(aoti_torch_dtype_element_size(type_.code))},
           {query(aoti_torch_get_sizes, handle), rank},
           {query(aoti_torch_get_strides, handle), rank}};
  if (!data && numel() > 0) {
    throw std::invalid_argument("fused_ops: got a tensor whose storage has been freed");
  }
}

void ReleaseTensor::operator()(AtenTensorHandle handle) const {
  aoti_torch_delete_tensor_object(handle);
}

Tensor Tensor::empty(ShapeRef sizes, ShapeRef strides, ScalarType type, Device device) {
  AtenTensorHandle handle;
  const auto status = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                               type.code, device.type, device.index, &handle);
  if (status != AOTI_TORCH_SUCCESS && !last_torch_error()) {
    // Batch-size finders look for PyTorch's own words. _runtime/errors.py reads the rest.
    const std::string words =
        device.is_cpu() ? "DefaultCPUAllocator: can't allocate memory." : "CUDA out of memory.";
    const size_t bytes = element_count(sizes) * aoti_torch_dtype_element_size(type.code);
    throw std::runtime_error(words + " Tried to allocate " + std::to_string(bytes) +
                             " bytes on device " + std::to_string(device.index) + ".");
  }
  check(status);
  return Tensor(handle);
}

Tensor Tensor::empty(ShapeRef sizes, ScalarType type, Device device) {
  return empty(sizes, dense_strides(sizes, {}), type, device);
}

Tensor Tensor::empty_like(const Tensor& model) {
  return empty(model.sizes(), dense_strides(model.sizes(), {model.view_}), model.type_,
               model.device_);
}

Tensor Tensor::to(DType dtype, Device device) && {
  if (dtype == this->dtype() && device == device_) return std::move(*this);
  Tensor copy = empty(sizes(), dense_strides(sizes(), {view_}), ScalarType::of(dtype), device);
  if (rank() == 0 && device_.is_cpu() && !device.is_cpu()) {
    // A CPU scalar travels as a kernel argument, so that a CUDA graph can capture it.
    double value;
    std::memcpy(&value, std::move(*this).to(DType::kFloat64).view().buffer.data, sizeof(value));
    copy.fill(value);
  } else {
    copy.assign(*this);
  }
  return copy;
}

Tensor Tensor::copy(ShapeRef sizes, ShapeRef strides) const {
  Tensor copy = empty(sizes, strides, type_, device_);
  copy.assign(*this);
  return copy;
}

Tensor Tensor::alias(ShapeRef sizes, ShapeRef strides, int64_t offset) const {
  AtenTensorHandle handle;
  check(aoti_torch__reinterpret_tensor(handle_.get(), sizes.size(), sizes.data(), strides.data(),
                                       offset, &handle));
  return Tensor(handle);
}

void Tensor::fill(double value) { check(aoti_torch_aten_fill__Scalar(handle_.get(), value)); }

void Tensor::assign(const Tensor& values) {
  check(aoti_torch_copy_(handle_.get(), values.handle_.get(), /*non_blocking=*/false));
}

bool Tensor::is_contiguous() const { return query(aoti_torch_is_contiguous, handle_.get()); }

namespace {

// The dispatcher takes over the handles that it gets.
StableIValue shared(const Tensor& tensor) {
  AtenTensorHandle handle;
  check(aoti_torch_new_tensor_handle(tensor.handle(), &handle));
  return stable::from(handle);
}

// Calls the overload that writes into its last argument.
template <class... Slots>
void call_with_out(const char* name, Slots... slots) {
  StableIValue stack[] = {slots...};
  check(torch_call_dispatcher(name, "out", stack, TORCH_ABI_VERSION));
  aoti_torch_delete_tensor_object(stable::to<AtenTensorHandle>(stack[0]));
}

// The dispatcher's C interface takes no Scalar, so such an operator has a function for each device.
template <auto* kOnCpu>
auto* on_device_of(const Tensor& tensor, const char* cuda_name) {
  if (tensor.device().is_cpu()) return kOnCpu;
  static const auto on_cuda =
      find_cuda_function<std::remove_pointer_t<decltype(kOnCpu)>>(cuda_name);
  return on_cuda;
}

}  // namespace

void aten_mm(const Tensor& left, const Tensor& right, const Tensor& result) {
  if (result.numel() > 0) call_with_out("aten::mm", shared(left), shared(right), shared(result));
}

void aten_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& result) {
  const ShapeRef sizes = weight.sizes(), strides = weight.view().strides;
  // aten::linear would come to the same product, through four more dispatches.
  if (!bias) {
    return aten_mm(x, weight.alias(Shape{sizes[1], sizes[0]}, Shape{strides[1], strides[0]}),
                   result);
  }
  if (result.numel() == 0) return;
  // Unlike a parameter, its alias needs no gradient, which `out` would refuse.
  call_with_out("aten::linear", shared(x), stable::from(weight.detached().release()),
                stable::from(std::optional(bias->detached().release())), shared(result));
}

void aten_addmm(const Tensor& addend, const Tensor& left, const Tensor& right,
                const Tensor& result) {
  const auto addmm = on_device_of<aoti_torch_cpu_addmm_out>(result, "aoti_torch_cuda_addmm_out");
  check(addmm(result.handle(), addend.handle(), left.handle(), right.handle(), 1, 1));
}

Tensor aten_linear_gelu(const Tensor& x, const Tensor& transposed_weight, const Tensor& bias) {
  using Function = AOTITorchError(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, double,
                                  double, int32_t, AtenTensorHandle*);
  static const auto run = find_cuda_function<Function>("aoti_torch_cuda__addmm_activation");
  AtenTensorHandle result;
  check(run(bias.detached().handle(), x.handle(), transposed_weight.handle(), 1, 1, /*use_gelu=*/1,
            &result));
  return Tensor(result);
}

Tensor aten_grouped_mm(const Tensor& left, const Tensor& right, const Tensor& ends) {
  StableIValue stack[] = {shared(left), shared(right),
                          stable::from(std::optional(ends.detached().release())),
                          stable::from(std::nullopt), stable::from(std::nullopt)};
  check(torch_call_dispatcher("aten::_grouped_mm", "", stack, TORCH_ABI_VERSION));
  return Tensor(stable::to<AtenTensorHandle>(stack[0]));
}

void aten_div(const Tensor& dividend, const Tensor& divisor, const Tensor& result) {
  call_with_out("aten::div", shared(dividend), shared(divisor), shared(result));
}

void aten_mul(const Tensor& first, const Tensor& second, const Tensor& result) {
  call_with_out("aten::mul", shared(first), shared(second), shared(result));
}

Tensor aten_add(const Tensor& first, const Tensor& second) {
  const auto add = on_device_of<aoti_torch_cpu_add_Tensor>(first, "aoti_torch_cuda_add_Tensor");
  AtenTensorHandle sum;
  check(add(first.handle(), second.handle(), 1, &sum));
  return Tensor(sum);
}

}  // namespace fused_ops
