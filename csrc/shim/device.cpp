#include "shim/device.h"

#include <torch/csrc/stable/ops.h>

#include "api/parallel.h"
#include "api/runtime.h"
#include "shim/c_interface.h"

namespace fused_ops {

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
  static const auto current_stream =
      find_cuda_function<AOTITorchError(int32_t, void**)>("aoti_torch_get_current_cuda_stream");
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
