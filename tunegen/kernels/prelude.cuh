// What nvcc and the standard library give any file, and NVRTC does not. It needs no other header.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;  // as libcu++ has it under NVRTC
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using intptr_t = int64_t;
using uintptr_t = uint64_t;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;

#define __asm__ asm
#define __volatile__ volatile

#if __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstdint>  // for INT32_MAX and the like
#endif
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define M_E 2.71828182845904523536
#define M_LN2 0.69314718055994530942
#define M_LOG2E 1.44269504088896340736
#define M_PI 3.14159265358979323846
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::ptrdiff_t, ::size_t;
using ::abs, ::ceil, ::cos, ::erf, ::exp, ::fabs, ::floor, ::fmax, ::fmin, ::log, ::pow, ::sin, ::sqrt, ::tanh;

// libcu++ has these too, but its <algorithm> adds a second to every compile, and older releases lack it.
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}

}  // namespace std

// For the check of a description's `args` against its kernel's parameters.
namespace tunegen {

enum Kind { Pointer = 1, Int32 = 2, Int64 = 4, Float32 = 8, Float64 = 16, Struct = 32 };

template <class T> constexpr int kind = sizeof(T) > 8 ? Struct : sizeof(T) == 8 ? Int64 : Int32;
template <class T> constexpr int kind<T*> = Pointer;
template <class T> constexpr int kind<T* __restrict__> = Pointer;
template <> constexpr int kind<float> = Float32;
template <> constexpr int kind<double> = Float64;

template <class Kernel> struct Parameters;
template <class... T> struct Parameters<void(T...)> {
  static constexpr int count = sizeof...(T);
  static constexpr bool takes(int position, int kinds) {
    int at = 0;
    return ((at++ != position || (kind<T> & kinds)) && ...);
  }
};

}  // namespace tunegen
