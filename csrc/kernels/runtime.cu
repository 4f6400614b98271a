#include <array>
#include <mutex>
#include <stdexcept>

#include "kernels/runtime.h"

namespace fused_ops::cuda {
namespace {

constexpr int kMaxDevices = 128;  // PyTorch's device index is a signed byte.

// Compiled with the flags of every other kernel, so it shows which of our code a device runs.
__global__ void probe() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

std::string advice(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction: {
      const int device = current_device();
      return ". Rebuild fused_ops with TORCH_CUDA_ARCH_LIST=" +
             std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, device)) + "." +
             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
    }
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". Update the NVIDIA driver, or rebuild fused_ops with an older CUDA toolkit";
    default:
      return "";
  }
}

}  // namespace

const DeviceInfo& device_info(int device) {
  static std::array<DeviceInfo, kMaxDevices> infos;
  static std::array<std::once_flag, kMaxDevices> filled;
  std::call_once(filled.at(device), [device] {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe));
    // Older PTX runs on a new device too, but without the wait instruction.
    infos[device] = {attribute(cudaDevAttrMultiProcessorCount, device), code.ptxVersion >= 90};
  });
  return infos[device];
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

std::string build_description() {
  std::string text = std::to_string(CUDART_VERSION / 1000) + "." +
                     std::to_string(CUDART_VERSION % 1000 / 10) + " for";
  for (int architecture : {__CUDA_ARCH_LIST__}) text += " sm_" + std::to_string(architecture / 10);
  return text;
}

void check(int status) {
  const auto error = static_cast<cudaError_t>(status);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next call starts clean.
  throw std::runtime_error("fused_ops (CUDA " + build_description() +
                           "): CUDA error: " + cudaGetErrorString(error) + advice(error));
}

}  // namespace fused_ops::cuda
