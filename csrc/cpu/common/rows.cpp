#include "cpu/common/rows.h"

#include "cpu/common/convert.h"

namespace fused_ops::cpu {

template <class R>
void gather(const Buffer& buffer, int64_t start, int64_t stride, int count, R* to) {
  visit_float(buffer.dtype, [&]<class T>() {
    const T* from = reinterpret_cast<const T*>(buffer.data) + start;
    vectorised([=] {
      for_each_offset(count, stride, [=](int64_t i, int64_t at) { to[i] = widen(from[at]); });
    });
  });
}

template <class R>
void scatter(const R* from, int count, const Buffer& buffer, int64_t start, int64_t stride) {
  visit_float(buffer.dtype, [&]<class T>() {
    T* to = reinterpret_cast<T*>(buffer.data) + start;
    vectorised([=] {
      for_each_offset(count, stride, [=](int64_t i, int64_t at) { to[at] = narrow<T>(from[i]); });
    });
  });
}

template <class R>
Row<R>::Row(const Loop& rows)
    : rows_(rows),
      size_(rows.axes[0].size),
      scratch_(new R[int64_t{kMaxOperands} * padded(size_)]) {}

template <class R>
void Row<R>::move_to(int64_t index) {
  start_ = {};
  for (const Axis& axis : std::span(rows_.axes).subspan(1)) {
    const int64_t outer = index < axis.size ? 0 : index / axis.size;
    for (int k = 0; k < kMaxOperands; ++k)
      start_[k] += (index - outer * axis.size) * axis.strides[k];
    index = outer;
  }
}

template <class R>
R* Row<R>::in_place(int operand) const {
  const Buffer& buffer = rows_.operands[operand];
  const bool usable = buffer.element_size == sizeof(R) && rows_.axes[0].strides[operand] == 1;
  return usable ? reinterpret_cast<R*>(buffer.data) + start_[operand] : nullptr;
}

template <class R>
const R* Row<R>::read(int operand, int count) {
  if (const R* values = in_place(operand)) return values;
  gather(rows_.operands[operand], start_[operand], rows_.axes[0].strides[operand], count,
         scratch(operand));
  return scratch(operand);
}

template <class R>
R* Row<R>::destination(int operand) {
  R* values = in_place(operand);
  return values ? values : scratch(operand);
}

template <class R>
void Row<R>::write(int operand) {
  const Buffer& buffer = rows_.operands[operand];
  if (!buffer.data || in_place(operand)) return;
  scatter(scratch(operand), size_, buffer, start_[operand], rows_.axes[0].strides[operand]);
}

template <class R>
std::unique_ptr<R[]> read_vector(const Buffer& vector, int size, R offset) {
  auto values = std::make_unique<R[]>(size);
  if (vector.data) gather(vector, 0, 1, size, values.get());
  for (int i = 0; i < size; ++i) values[i] += offset;
  return values;
}

template void gather(const Buffer&, int64_t, int64_t, int, float*);
template void gather(const Buffer&, int64_t, int64_t, int, double*);
template void scatter(const float*, int, const Buffer&, int64_t, int64_t);
template void scatter(const double*, int, const Buffer&, int64_t, int64_t);
template class Row<float>;
template class Row<double>;
template std::unique_ptr<float[]> read_vector(const Buffer&, int, float);
template std::unique_ptr<double[]> read_vector(const Buffer&, int, double);

}  // namespace fused_ops::cpu
