// Branch-free scalar building blocks. The CPU loops vectorise them once per instruction set, and
// the SYCL kernels compile the same text.
#pragma once

#include <cstdint>

// Internal linkage prevents the linker from using one instruction set's copy in another's code.
#define QLX_INLINE static inline __attribute__((always_inline))
#define QLX_LAMBDA __attribute__((always_inline))

// Before a loop whose iterations are independent.
#ifdef __clang__
#define QLX_IVDEP _Pragma("clang loop vectorize(assume_safety)")
#else
#define QLX_IVDEP _Pragma("GCC ivdep")
#endif

namespace qlx {

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
constexpr float kSmallestNormal = 0x1p-126f;
constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0x7f800000u;

QLX_INLINE uint32_t float_to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
QLX_INLINE float bits_to_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Both return `x` when it is NaN.
template <class T>
QLX_INLINE T maximum(T x, T low) {
  return x < low ? low : x;
}
template <class T>
QLX_INLINE T minimum(T x, T high) {
  return high < x ? high : x;
}
template <class T>
QLX_INLINE T clamp(T x, T low, T high) {
  return minimum(maximum(x, low), high);
}

QLX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
QLX_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

QLX_INLINE float magnitude(float x) { return __builtin_fabsf(x); }
QLX_INLINE float copy_sign(float x, float sign) { return __builtin_copysignf(x, sign); }
QLX_INLINE float round_half_even(float x) { return __builtin_rintf(x); }
QLX_INLINE double round_half_even(double x) { return __builtin_rint(x); }

// Magnitudes compare like their bits, with NaN largest, so an integer maximum propagates NaN.
QLX_INLINE int32_t get_magnitude_bits(float x) { return static_cast<int32_t>(float_to_bits(x) & ~kSignBit); }

// Explicit, with contraction off, so that a vector loop and its tail round alike.
QLX_INLINE float mul_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__SYCL_DEVICE_ONLY__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Coefficients from the constant term up.
template <class... Rest>
QLX_INLINE float polynomial(float x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return mul_add(polynomial(x, rest...), x, constant);
  }
}

// Adding this to a magnitude below 2^22 leaves the nearest integer in the sum's low bits.
constexpr float kIntegerShift = 0x1.8p23f;

QLX_INLINE int32_t extract_shifted_integer(float shifted) {
  return static_cast<int32_t>(float_to_bits(shifted) - float_to_bits(kIntegerShift));
}

// For -126 <= n <= 127.
QLX_INLINE float power_of_two(int32_t n) { return bits_to_float(static_cast<uint32_t>(n + 127) << 23); }

}  // namespace qlx
