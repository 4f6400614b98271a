// Element types, and the helpers that turn a run-time choice into a template argument.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define FUSED_OPS_INLINE __host__ __device__ __forceinline__
// Before a template for host and device that calls a function which only one of them has.
#define FUSED_OPS_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define FUSED_OPS_CALLS_EITHER_SIDE
#define FUSED_OPS_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define FUSED_OPS_NO_UNROLL _Pragma("unroll 1")
#else
#define FUSED_OPS_NO_UNROLL
#endif

namespace fused_ops {

enum class DType { kOther, kBool, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_floating(DType dtype) {
  return is_half(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

constexpr bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

// The floating-point dtype that holds the values of both.
constexpr DType promote(DType a, DType b) {
  if (a == b) return a;
  return a == DType::kFloat64 || b == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The dtype that is stored as a T.
template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, Half>       ? DType::kFloat16
                           : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                           : std::is_same_v<T, float>    ? DType::kFloat32
                           : std::is_same_v<T, double>   ? DType::kFloat64
                           : std::is_same_v<T, uint8_t>  ? DType::kBool
                           : std::is_same_v<T, int32_t>  ? DType::kInt32
                           : std::is_same_v<T, int64_t>  ? DType::kInt64
                                                         : DType::kOther;

// The accuracy that a result needs. 16-bit results use float arithmetic with shorter polynomials.
enum class Precision { k16, k32, k64 };

template <Precision P>
using Real = std::conditional_t<P == Precision::k64, double, float>;

template <class T>
constexpr Precision kPrecisionOf = sizeof(T) == 2   ? Precision::k16
                                   : sizeof(T) == 4 ? Precision::k32
                                                    : Precision::k64;

template <class T>
using RealOf = Real<kPrecisionOf<T>>;

// std::array for host and device.
template <class T, int N>
struct Array {
  T items[N];

  FUSED_OPS_INLINE T& operator[](int i) { return items[i]; }
  FUSED_OPS_INLINE const T& operator[](int i) const { return items[i]; }
};

template <class... T>
struct Types {
  static constexpr int kSize = sizeof...(T);
};

// Calls visit<T>() with the list's type number `index`.
template <class... T, class Visitor>
void visit_type(Types<T...>, int index, Visitor&& visit) {
  int position = 0;
  if (!((position++ == index && (visit.template operator()<T>(), true)) || ...)) {
    throw std::logic_error("fused_ops: no kernel for this type");
  }
}

// Calls visit<T>() with the list's type that stores `dtype`.
template <class... T, class Visitor>
void visit_dtype(Types<T...> types, DType dtype, Visitor&& visit) {
  int index = 0;
  (void)((kDTypeOf<T> == dtype || (++index, false)) || ...);
  visit_type(types, index, visit);
}

template <class Visitor>
void visit_float(DType dtype, Visitor&& visit) {
  visit_dtype(Types<Half, BFloat16, float, double>{}, dtype, visit);
}

constexpr DType arithmetic_type(DType dtype) { return promote(dtype, DType::kFloat32); }

// The row kernels take any dtype with float32 arithmetic but float64, which goes only with itself.
constexpr DType readable_type(DType dtype, DType arithmetic) {
  return arithmetic_type(dtype) == arithmetic ? dtype : arithmetic;
}

// Calls visit<R>() with the type of the arithmetic.
template <class Visitor>
void visit_arithmetic(DType dtype, Visitor&& visit) {
  visit_dtype(Types<float, double>{}, arithmetic_type(dtype), visit);
}

// Beside a tensor of dtype `main`, kernels take that dtype or the arithmetic's. This gives the one
// that stands in for `wanted`.
constexpr DType same_or_wider(DType main, DType wanted) {
  return wanted == main ? main : arithmetic_type(main);
}

// Calls visit<U>() with T or RealOf<T>, whichever `dtype` is.
template <class T, class Visitor>
void visit_same_or_wider(DType dtype, Visitor&& visit) {
  visit_type(Types<T, RealOf<T>>{}, dtype == arithmetic_type(dtype), visit);
}

// Calls visit<T, U>() for `main` and for a dtype that same_or_wider() allows beside it.
template <class Visitor>
void visit_float_and_wider(DType main, DType other, Visitor&& visit) {
  visit_float(main, [&]<class T>() {
    visit_same_or_wider<T>(other, [&]<class U>() { visit.template operator()<T, U>(); });
  });
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace fused_ops
