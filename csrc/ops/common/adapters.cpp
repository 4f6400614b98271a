#include "ops/common/adapters.h"

#include <algorithm>
#include <numeric>

namespace fused_ops {

void check_factor(const Checks& checks, const char* name, const Tensor& factor, const Tensor& x) {
  if (factor.dtype() != x.dtype() && factor.dtype() != arithmetic_type(x.dtype())) {
    checks.fail(name, " must be ", x.scalar_type().name(), " like x",
                is_half(x.dtype()) ? ", or torch.float32" : "", ", but got ",
                factor.scalar_type().name());
  }
  checks.same_device(name, factor, "x", x.device());
}

void check_matrix(const Checks& checks, const char* name, const Tensor& matrix, int64_t rows,
                  int64_t columns, const Tensor& x) {
  checks.like_x(name, matrix, x);
  checks.shape(name, matrix, Shape{rows, columns});
}

void check_masks(const Checks& checks, std::span<const OptionalTensor> masks, size_t count,
                 int64_t rows, int64_t columns, const Tensor& x) {
  if (masks.size() != count) checks.fail("each adapter must have a mask or None");
  for (const OptionalTensor& mask : masks) {
    if (!mask) continue;
    if (mask->dtype() != DType::kBool) checks.fail("a mask must be torch.bool");
    checks.same_device("a mask", *mask, "x", x.device());
    checks.shape("a mask", *mask, Shape{rows, columns});
  }
}

void Adapters::check(const Checks& checks, const Tensor& x, int64_t inputs) const {
  const size_t count = std::reduce(counts.begin(), counts.end());
  const auto is_count = [&](int64_t own) { return size_t(own) <= count; };
  if (!std::ranges::all_of(counts, is_count) || a.size() != count || b.size() != count ||
      scales.size() != count || boosts.size() != count) {
    checks.fail("each adapter must have its a, b, scale, boost and layer");
  }
  for (size_t i = 0; i < count; ++i) {
    check_factor(checks, "a", a[i], x);
    if (a[i].rank() != 2 || a[i].sizes()[1] != inputs) {
      checks.fail("a must have shape [rank, ", inputs, "], but got ", describe(a[i].sizes()));
    }
    check_factor(checks, "b", b[i], x);
    if (b[i].rank() != 2 || b[i].sizes()[1] != a[i].sizes()[0]) {
      checks.fail("b must have shape [out_features, ", a[i].sizes()[0], "], but got ",
                  describe(b[i].sizes()));
    }
  }
}

int64_t Adapters::total_rank() const {
  int64_t total = 0;
  for (size_t i = 0; i < a.size(); ++i) total += padded_rank(i);
  return total;
}

}  // namespace fused_ops
