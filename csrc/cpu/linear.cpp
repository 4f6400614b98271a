#include "api/linear.h"

#include <algorithm>

#include "api/gated.h"
#include "api/parallel.h"
#include "api/partials.h"

namespace fused_ops {

// Each patch stays in cache from its gradients to its product and its sums.
void gate_gradients(Cpu cpu, const Matrix& product_grad, const GateGradients& g) {
  constexpr int64_t kPatchColumns = cpu::kGrain / kStripRows;
  const int64_t across = ceil_div(product_grad.columns, kPatchColumns);
  const auto run_patch = [&](int64_t strip, int64_t column) {
    const int64_t row = strip * kStripRows;
    const int64_t height = std::min<int64_t>(kStripRows, product_grad.rows - row);
    const int64_t width = std::min(kPatchColumns, product_grad.columns - column);
    const auto patch = [&](const Matrix& m) {
      return m.slice_rows(row, height).slice_columns(column, width);
    };
    const Matrix gate = patch(g.projections.gate), value = patch(g.projections.value);
    const GateAndValue grads{patch(g.grads.gate), patch(g.grads.value)};
    gated_backward(cpu, loop_over({gate, value, patch(product_grad), grads.gate, grads.value}),
                   {g.activation});
    if (g.product) gated_forward(cpu, loop_over({gate, value, patch(g.product)}), {g.activation});
    if (!g.strip_sums.gate) return;
    const auto add_columns = [&](const Matrix& terms, const Matrix& sums) {
      const Matrix row_of_sums = sums.slice_rows(strip, height, /*step=*/0);
      add_partials(cpu, loop_over({terms, row_of_sums.slice_columns(column, width)}), 1);
    };
    add_columns(grads.gate, g.strip_sums.gate);
    if (grads.value) add_columns(grads.value, g.strip_sums.value);
  };
  cpu::parallel_for(strip_count(product_grad.rows) * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) run_patch(i / across, i % across * kPatchColumns);
  });
}

}  // namespace fused_ops
