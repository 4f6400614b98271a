// Runs a kernel where its tensors are.
#pragma once

#include "core/backend.h"
#include "shim/tensor.h"

struct DeviceGuardOpaque;

namespace fused_ops {

// Makes a GPU current while it lives.
class GpuScope {
 public:
  explicit GpuScope(int device);
  ~GpuScope();
  GpuScope(const GpuScope&) = delete;

  Gpu gpu() const;

 private:
  int device_;
  DeviceGuardOpaque* guard_ = nullptr;
};

// Calls run(Cpu) or run(Gpu), the latter with PyTorch's current stream.
template <class Run>
void on_device([[maybe_unused]] Device device, Run&& run) {
#ifdef FUSED_OPS_WITH_CUDA
  if (!device.is_cpu()) return run(GpuScope(device.index).gpu());
#endif
  run(Cpu{});
}

}  // namespace fused_ops
