#include "core/loss_plan.h"

#include <algorithm>

#include "core/linear_plan.h"

namespace fused_ops {
namespace {

constexpr int64_t kLineBytes = 128, kPackBytes = 16, kTileRows = 256;

// The CPU needs fewer rows for its full speed, and multiplies a float32 copy of them.
constexpr int64_t kMostCpuBytes = kMostLogitBytes / 4;

// restore_target_terms compares all pairs of a chunk's targets, which many classes outweigh.
constexpr int64_t kMostFusedRows = 8192, kFewestFusedClasses = 8192;

}  // namespace

LossPlan plan_loss(const Matrix& x, const Matrix& weight, const Matrix& bias, bool is_cpu,
                   bool may_fuse) {
  const int64_t classes = weight.rows, size = x.buffer.element_size;
  const bool is_fused = may_fuse && x.buffer.dtype == DType::kBFloat16 &&
                        classes >= kFewestFusedClasses && suits_tma(x) && suits_tma(weight) &&
                        (!bias || bias.column_stride == 1);
  const int64_t alignment = is_fused ? kLineBytes : is_cpu || size > 2 ? size : kPackBytes;
  const int64_t row_stride = round_up(classes, alignment / size);
  const int64_t row_bytes = std::max(row_stride, x.columns) * size;
  int64_t most = (is_cpu ? kMostCpuBytes : kMostLogitBytes) / row_bytes;
  if (is_fused) most = std::min(most, kMostFusedRows);

  // As few chunks as can be, of about one size, in whole tiles.
  const int64_t step = most >= kTileRows ? kTileRows : 1;
  const int64_t chunks = std::max<int64_t>(ceil_div(x.rows, most / step * step), 1);
  return {round_up(ceil_div(x.rows, chunks), step), row_stride, is_fused};
}

}  // namespace fused_ops
