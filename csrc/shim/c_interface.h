// PyTorch's stable C interface. Only this folder's .cpp files include it.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <stdexcept>

namespace fused_ops {

namespace stable = torch::stable::detail;

// A function that not every PyTorch has, or null. Linking it would keep the library from loading.
template <class Function>
Function* find_in(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return loaded ? reinterpret_cast<Function*>(dlsym(loaded, name)) : nullptr;
}

template <class Function>
Function* find_cuda_function(const char* name) {
  if (auto* function = find_in<Function>("libtorch_cuda.so", name)) return function;
  throw std::runtime_error("fused_ops: GPU tensors need a CUDA build of PyTorch");
}

// PyTorch's own account of the last failure. Releases before 2.13 only log it.
inline const char* last_torch_error() {
  static const auto what =
      find_in<const char*()>("libtorch_cpu.so", "torch_exception_get_what_without_backtrace");
  return what ? what() : nullptr;
}

inline void check(AOTITorchError status) {
  if (status == AOTI_TORCH_SUCCESS) return;
  const char* reason = last_torch_error();
  throw std::runtime_error(reason ? reason : "fused_ops: a call into PyTorch failed");
}

}  // namespace fused_ops
