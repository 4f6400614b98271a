// Where a kernel runs. Each kernel has an overload for each backend.
#pragma once

#include <cstddef>
#include <memory>

namespace fused_ops {

struct Cpu {};

struct Gpu {
  int device;    // It is the current device.
  void* stream;  // A cudaStream_t.

  // Scratch memory from PyTorch's allocator. It may be let go once the kernels are in the stream.
  std::shared_ptr<char> (*allocate)(int device, size_t bytes);
};

}  // namespace fused_ops
