#include "api/lora.h"

#include "cpu/common/convert.h"

namespace fused_ops {
namespace {

template <class From, class To>
void convert_one(const Conversion& c) {
  using R = RealOf<To>;
  for (int64_t row = 0; row < c.to.rows; ++row) {
    for (int64_t column = 0; column < c.to.columns; ++column) {
      const bool exists = row < c.from.rows && column < c.from.columns;
      const int64_t index = row * c.from.row_stride + column * c.from.column_stride;
      const R value = exists ? cpu::widen(c.from.data<From>()[index]) * R(c.scale) : 0;
      c.to.data<To>()[row * c.to.row_stride + column * c.to.column_stride] = cpu::narrow<To>(value);
    }
  }
}

}  // namespace

void convert(Cpu, std::span<const Conversion> conversions) {
  for (const Conversion& c : conversions) {
    visit_float(c.from.buffer.dtype, [&]<class From>() {
      visit_float(c.to.buffer.dtype, [&]<class To>() { convert_one<From, To>(c); });
    });
  }
}

}  // namespace fused_ops
