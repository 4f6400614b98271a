#include "api/masked.h"

#include "cpu/common/sum.h"
#include "math/masked.h"

namespace fused_ops {
namespace {

template <class T>
void select_run(const Loop& loop, const cpu::Blocks::Run& run) {
  const T* if_set = reinterpret_cast<const T*>(loop.operands[0].data) + run.start[0];
  const T* if_clear = reinterpret_cast<const T*>(loop.operands[1].data) + run.start[1];
  const uint8_t* mask = reinterpret_cast<const uint8_t*>(loop.operands[2].data) + run.start[2];
  T* result = reinterpret_cast<T*>(loop.operands[3].data) + run.start[3];
  const auto select = [=, size = run.size](int64_t set_step, int64_t clear_step, int64_t mask_step,
                                           int64_t result_step) {
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) {
      const T set = if_set[i * set_step], clear = if_clear[i * clear_step];
      result[i * result_step] = mask[i * mask_step] ? set : clear;
    }
  };
  // The common strides get vector code of their own.
  const Offsets& steps = loop.axes[0].strides;
  const bool dense = steps[1] == 1 && steps[3] == 1;
  if (dense && steps[0] == 1 && steps[2] == 1) return select(1, 1, 1, 1);
  if (dense && steps[0] == 1 && steps[2] == 0) return select(1, 1, 0, 1);
  if (dense && steps[0] == 0 && steps[2] == 0) return select(0, 1, 0, 1);
  select(steps[0], steps[1], steps[2], steps[3]);
}

}  // namespace

void select_bits(Cpu, const Loop& loop) {
  visit_bits(loop.operands[0].element_size, [&]<class T>() {
    cpu::share_blocks(loop, [&](int64_t begin, int64_t end) {
      for (cpu::Blocks blocks(loop, begin, end); blocks.next();) {
        cpu::vectorised([&] {
          for (const auto& run : blocks.runs()) select_run<T>(loop, run);
        });
      }
    });
  });
}

void mask_and_sum(Cpu, const Loop& loop) {
  visit_float(loop.operands[0].dtype,
              [&]<class T>() { cpu::sum<2, 1>(loop, math::MaskedGradient<RealOf<T>>{}, 1); });
}

}  // namespace fused_ops
