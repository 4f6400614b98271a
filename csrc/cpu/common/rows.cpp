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
VectorValues<R>::VectorValues(const Buffer& vector, int size, R offset)
    : values_(reinterpret_cast<const R*>(vector.data)) {
  if (vector.data && vector.element_size == sizeof(R) && offset == 0) return;
  copy_ = aligned_array<R>(size);
  R* const copy = copy_.get();
  values_ = copy;
  if (!vector.data) {
    std::fill_n(copy, size, offset);
    return;
  }
  gather(vector, 0, 1, size, copy);
  if (offset != 0) for_each_column(size, [=](int64_t i) { copy[i] += offset; });
}

template void gather(const Buffer&, int64_t, int64_t, int, float*);
template void gather(const Buffer&, int64_t, int64_t, int, double*);
template void scatter(const float*, int, const Buffer&, int64_t, int64_t);
template void scatter(const double*, int, const Buffer&, int64_t, int64_t);
template class VectorValues<float>;
template class VectorValues<double>;

}  // namespace fused_ops::cpu
