// What the rest of the library needs from the CUDA runtime, without its headers.
#pragma once

#include <string>

namespace fused_ops::cuda {

constexpr int kMaxDevices = 128;  // PyTorch's device index is a signed byte.

struct DeviceInfo {
  int multiprocessors;
  bool overlaps_launches;  // Whether our code for this device has programmatic dependent launch.
  bool runs_hopper_code;   // Whether that code is sm_90a, which csrc/hopper needs.
};

// `device` must be current.
const DeviceInfo& device_info(int device);

int current_device();

// The toolkit and the targets, from setup.py. For example "CUDA 13.0 for sm_80 compute_80".
std::string build_description();

// Throws unless `status`, a cudaError_t, is success.
void check(int status);

}  // namespace fused_ops::cuda
