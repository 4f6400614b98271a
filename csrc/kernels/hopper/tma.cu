#include <cudaTypedefs.h>

#include <stdexcept>

#include "kernels/common/launch.cuh"
#include "kernels/hopper/tma.cuh"

namespace fused_ops::hopper {

CUtensorMap make_tensor_map(const Stack& stack, int box_rows) {
  static const auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      cuda::driver_function("cuTensorMapEncodeTiled"));
  const Matrix& matrix = stack.first;
  CUtensorMap map{};
  if (!matrix) return map;
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows),
                              cuuint64_t(stack.layers)};
  const cuuint64_t size = matrix.buffer.element_size;
  const cuuint64_t strides[] = {matrix.row_stride * size,
                                (stack.layers > 1 ? stack.layer_stride : matrix.row_stride) * size};
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.buffer.data, sizes, strides, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (attempt() == CUDA_SUCCESS) return map;
  cuda::current_context();  // The driver needs a context, and this thread may not have one yet.
  if (const CUresult status = attempt(); status != CUDA_SUCCESS) {
    throw std::runtime_error("fused_ops: cuTensorMapEncodeTiled failed with CUDA error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace fused_ops::hopper
