// Where a kernel runs. Each kernel has an overload for each backend.
#pragma once

namespace fused_ops {

struct Cpu {};

struct Gpu {
  int device;    // It is the current device.
  void* stream;  // A cudaStream_t.
};

}  // namespace fused_ops
