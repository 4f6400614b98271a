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
Aligned<R> read_vector(const Buffer& vector, int size, R offset) {
  auto values = aligned_array<R>(size);
  std::fill_n(values.get(), size, 0);
  if (vector.data) gather(vector, 0, 1, size, values.get());
  for (int i = 0; i < size; ++i) values[i] += offset;
  return values;
}

template void gather(const Buffer&, int64_t, int64_t, int, float*);
template void gather(const Buffer&, int64_t, int64_t, int, double*);
template void scatter(const float*, int, const Buffer&, int64_t, int64_t);
template void scatter(const double*, int, const Buffer&, int64_t, int64_t);
template Aligned<float> read_vector(const Buffer&, int, float);
template Aligned<double> read_vector(const Buffer&, int, double);

}  // namespace fused_ops::cpu
