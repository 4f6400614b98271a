#include "api/lora.h"

#include "cpu/common/convert.h"

namespace fused_ops {
namespace {

template <class From, class To>
void convert_one(const Conversion& c) {
  using R = RealOf<To>;
  for (int64_t row = 0; row < c.to.rows; ++row) {
    for (int64_t column = 0; column < c.to.columns; ++column) {
      R sum = 0;
      if (row < c.from.rows && column < c.from.columns) {
        const int64_t first = row * c.from.row_stride + column * c.from.column_stride;
        for (int64_t part = 0; part < c.parts; ++part) {
          sum += cpu::widen(c.from.data<From>()[first + part * c.part_stride]);
        }
        sum *= R(c.scale);
      }
      c.to.data<To>()[row * c.to.row_stride + column * c.to.column_stride] = cpu::narrow<To>(sum);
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
