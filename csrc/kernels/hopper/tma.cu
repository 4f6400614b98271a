#include <cudaTypedefs.h>

#include <stdexcept>

#include "api/runtime.h"
#include "kernels/hopper/tma.cuh"

namespace fused_ops::hopper {
namespace {

// Looked up at run time, so that the library does not link the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                               cudaEnableDefault));
  if (!function) cuda::check(cudaErrorInsufficientDriver);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows) {
  static const auto encode = find_encoder();
  CUtensorMap map{};
  if (!matrix) return map;
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  const cuuint64_t row_bytes[] = {cuuint64_t(matrix.row_stride * matrix.buffer.element_size)};
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows)}, steps[] = {1, 1};
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.buffer.data, sizes, row_bytes,
                  box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  // A new thread, such as autograd's, has no context until the runtime gives it one.
  if (attempt() == CUDA_SUCCESS) return map;
  cuda::check(cudaSetDevice(cuda::current_device()));
  if (const CUresult status = attempt(); status != CUDA_SUCCESS) {
    throw std::runtime_error("fused_ops: cuTensorMapEncodeTiled failed with CUDA error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace fused_ops::hopper
