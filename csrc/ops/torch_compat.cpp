#include "ops/torch_compat.h"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>

#include "cpu/parallel.h"
#include "kernels/runtime.h"

namespace fused_ops {
namespace {

// PyTorch's own account of the last failure. Releases before 2.13 only log it.
const char* last_torch_error() {
  static const auto what = [] {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<const char* (*)()>(
        dlsym(library, "torch_exception_get_what_without_backtrace"));
  }();
  return what ? what() : nullptr;
}

void check(AOTITorchError status) {
  if (status == AOTI_TORCH_SUCCESS) return;
  const char* reason = last_torch_error();
  throw std::runtime_error(reason ? reason : "fused_ops: a call into PyTorch failed");
}

template <class T>
T query(AOTITorchError (*getter)(AtenTensorHandle, T*), AtenTensorHandle tensor) {
  T value;
  check(getter(tensor, &value));
  return value;
}

struct KnownType {
  int32_t code;
  const char* name;
};

// The first entries follow DType.
const std::vector<KnownType>& known_types() {
  static const std::vector<KnownType> types = {
      {aoti_torch_dtype_float16(), "float16"},
      {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_float32(), "float32"},
      {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_bool(), "bool"},
      {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_uint16(), "uint16"},
      {aoti_torch_dtype_uint32(), "uint32"},
      {aoti_torch_dtype_uint64(), "uint64"},
      {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},
      {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int64(), "int64"},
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

size_t position_of(ScalarType type) {
  return std::ranges::find(known_types(), type.code, &KnownType::code) - known_types().begin();
}

}  // namespace

ScalarType ScalarType::of(DType dtype) { return {known_types()[static_cast<int>(dtype)].code}; }

DType ScalarType::dtype() const {
  return static_cast<DType>(std::min(position_of(*this), static_cast<size_t>(DType::kOther)));
}

std::string ScalarType::name() const {
  const size_t position = position_of(*this);
  return position < known_types().size() ? std::string("torch.") + known_types()[position].name
                                         : "number " + std::to_string(code);
}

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

void Tensor::Release::operator()(AtenTensorHandle handle) const {
  aoti_torch_delete_tensor_object(handle);
}

Tensor Tensor::empty(ShapeRef sizes, ShapeRef strides, ScalarType type, Device device) {
  AtenTensorHandle handle;
  const auto status = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                               type.code, device.type, device.index, &handle);
  if (status != AOTI_TORCH_SUCCESS && !last_torch_error()) {
    // Batch-size finders look for PyTorch's own words.
    const std::string words =
        device.is_cpu() ? "DefaultCPUAllocator: can't allocate memory." : "CUDA out of memory.";
    throw std::runtime_error(words + " fused_ops tried to allocate " +
                             std::to_string(element_count(sizes)) + " elements of " + type.name());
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
    check(aoti_torch_copy_(copy.handle_.get(), handle_.get(), /*non_blocking=*/false));
  }
  return copy;
}

Tensor Tensor::contiguous_copy(ShapeRef sizes) const {
  Tensor copy = empty(sizes, type_, device_);
  check(aoti_torch_copy_(copy.handle_.get(), handle_.get(), /*non_blocking=*/false));
  return copy;
}

Tensor Tensor::alias(ShapeRef sizes, ShapeRef strides) const {
  AtenTensorHandle handle;
  check(aoti_torch__reinterpret_tensor(handle_.get(), sizes.size(), sizes.data(), strides.data(),
                                       /*storage_offset=*/0, &handle));
  return Tensor(handle);
}

void Tensor::fill(double value) { check(aoti_torch_aten_fill__Scalar(handle_.get(), value)); }

void aten_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& result) {
  namespace stable = torch::stable::detail;
  if (result.numel() == 0) return;
  // The dispatcher takes over the handles that it gets.
  const auto share = [](const Tensor& t) { return t.alias(t.sizes(), t.view().strides).release(); };
  StableIValue stack[] = {stable::from(share(x)), stable::from(share(weight)),
                          stable::from(bias ? std::optional(share(*bias)) : std::nullopt),
                          stable::from(share(result))};
  check(torch_call_dispatcher("aten::linear", "out", stack, TORCH_ABI_VERSION));
  aoti_torch_delete_tensor_object(stable::to<AtenTensorHandle>(stack[0]));
}

void cpu::parallel_for(int64_t count, int64_t grain,
                       const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) return body(0, count);
  torch::stable::parallel_for(0, count, grain, body);
}

#ifdef FUSED_OPS_WITH_CUDA

GpuScope::GpuScope(int device) : device_(device) {
  if (cuda::current_device() != device) check(aoti_torch_create_device_guard(device, &guard_));
}

GpuScope::~GpuScope() {
  if (guard_) aoti_torch_delete_device_guard(guard_);
}

Gpu GpuScope::gpu() const {
  // Looked up at run time, so that the library also loads beside a CPU-only PyTorch.
  static const auto current_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("fused_ops: GPU tensors need a CUDA build of PyTorch");
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
  }();
  const auto allocate = [](int device, size_t bytes) {
    const auto owner =
        std::make_shared<Tensor>(Tensor::empty(Shape{int64_t(bytes)}, {aoti_torch_dtype_uint8()},
                                               {aoti_torch_device_type_cuda(), device}));
    return std::shared_ptr<char>(owner, owner->view().buffer.data);
  };
  Gpu gpu{device_, nullptr, allocate};
  check(current_stream(device_, &gpu.stream));
  return gpu;
}

#endif

}  // namespace fused_ops
