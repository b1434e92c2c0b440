// exp, log and related functions over the whole float32 range, without branches or tables.
// The polynomials are minimax fits; the tests measure them against float64.
#pragma once

#include "core/scalar.h"

namespace qlx {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact

// e^x = 2^n * (1 + excess)
struct Exponential {
  int32_t n;
  float excess;
};

// For |r| <= ln(2) / 2.
QLX_INLINE float small_expm1(float r) {
  return mul_add(r * r, polynomial(r, 0.5f, 0.16666542f, 0.0416662805f, 0.00836662389f, 0.00139465183f), r);
}

QLX_INLINE Exponential split_exponential(float x) {
  const int32_t n = extract_shifted_integer(mul_add(x, kLog2E, kIntegerShift));
  const auto n_float = static_cast<float>(n);
  return {n, small_expm1(mul_add(n_float, -kLn2Low, mul_add(n_float, -kLn2High, x)))};
}

// In two steps, which reach both the subnormals and infinity.
QLX_INLINE float join_exponential(Exponential e) {
  const float half = power_of_two(e.n >> 1);
  return mul_add(e.excess, half, half) * power_of_two(e.n - (e.n >> 1));
}

QLX_INLINE float exponential(float x) { return join_exponential(split_exponential(clamp(x, -104.5f, 89.f))); }

// Within a rounding error of 0 below -87 and infinite above 88.4: all that 1 + e^x needs.
QLX_INLINE float one_plus_exp(float x) {
  const Exponential e = split_exponential(clamp(x, -87.f, 88.7f));
  return mul_add(e.excess + 1.f, power_of_two(e.n), 1.f);
}

// For x <= 88.
QLX_INLINE float exp_minus_one(float x) {
  const Exponential e = split_exponential(maximum(x, -87.f));
  return mul_add(e.excess, power_of_two(e.n), power_of_two(e.n) - 1.f);
}

// log(x) = n * ln(2) + remainder, for positive finite x
struct Logarithm {
  float n, remainder;
};

QLX_INLINE Logarithm split_logarithm(float x) {
  constexpr uint32_t kSqrtHalfBits = 0x3f3504f3u;
  const bool subnormal = x < kSmallestNormal;
  const uint32_t offset = float_to_bits(subnormal ? x * 0x1p23f : x) - kSqrtHalfBits;
  const float f = bits_to_float((offset & 0x7fffffu) + kSqrtHalfBits) - 1.f;
  const float s = f / (2.f + f), z = s * s;
  const float series = z * polynomial(z, 0.666667759f, 0.399775237f, 0.298722237f);
  return {static_cast<float>(static_cast<int32_t>(offset) >> 23) - (subnormal ? 23.f : 0.f), mul_add(s, series - f, f)};
}

QLX_INLINE float logarithm(float x) {
  const Logarithm l = split_logarithm(x);
  const float regular = mul_add(l.n, kLn2High, mul_add(l.n, kLn2Low, l.remainder));
  return x > 0.f ? (x < kInfinity ? regular : x) : (x == 0.f ? -kInfinity : kNan);
}

// For 0 <= x <= 1. The second term restores what the sum 1 + x lost to rounding.
QLX_INLINE float log_one_plus(float x) {
  const float sum = 1.f + x;
  const Logarithm l = split_logarithm(sum);
  return mul_add(l.n, kLn2, mul_add(x - (sum - 1.f), 1.f - 0.5f * x, l.remainder));
}

QLX_INLINE float hyperbolic_tangent(float x) {
  const float e = exp_minus_one(2.f * minimum(magnitude(x), 10.f));
  return copy_sign(e / (e + 2.f), x);
}

// As C's powf, for finite y.
QLX_INLINE float power(float x, float y) {
  const float abs_x = magnitude(x);
  const Logarithm l = split_logarithm(abs_x);
  // y * n keeps all its bits, so the error does not grow with the exponent of x.
  const float y_high = bits_to_float(float_to_bits(y) & 0xfffff000u);
  const float exact = y_high * l.n, inexact = mul_add(y - y_high, l.n, y * (l.remainder * kLog2E));
  const float estimate = clamp(exact + inexact, -152.f, 130.f);
  const int32_t n = extract_shifted_integer(estimate + kIntegerShift);
  const float fraction = clamp((exact - static_cast<float>(n)) + inexact, -0.51f, 0.51f);
  float result = join_exponential({n, small_expm1(fraction * kLn2)});
  result = abs_x == 0.f ? (y > 0.f ? 0.f : kInfinity) : result;
  result = abs_x < kInfinity ? result : (y > 0.f ? abs_x : 1.f / abs_x);
  const float half = 0.5f * y;
  const float negative_base = round_half_even(y) != y ? kNan : 1.f;
  const uint32_t odd_sign = (round_half_even(y) == y) & (round_half_even(half) != half) ? kSignBit : 0u;
  result *= (x < 0.f) & (x > -kInfinity) ? negative_base : 1.f;
  return y == 0.f ? 1.f : bits_to_float(float_to_bits(result) | (float_to_bits(x) & odd_sign));
}

// Beyond this both tails below are under 1e-9.
constexpr float kTailLimit = 6.f;

// A tail's fourth root is nearly a polynomial, which saves GELU an exponential and a division.
QLX_INLINE float fourth_power(float x) { return (x * x) * (x * x); }

// P(Z > a) for a standard normal Z and 0 <= a <= kTailLimit.
QLX_INLINE float normal_tail(float a) {
  return fourth_power(polynomial(a, 0.840896368f, -0.167731181f, -0.0502217524f, 0.00472821249f, 0.00366980117f,
                                 7.49925021e-05f, -0.000362549879f, 7.4059717e-05f, -5.73438365e-06f, 1.41667641e-07f));
}

// The same under the tanh approximation: (1 - tanh(sqrt(2 / pi) * (a + 0.044715 a^3))) / 2.
QLX_INLINE float tanh_normal_tail(float a) {
  return fourth_power(polynomial(a, 0.840896308f, -0.167727053f, -0.0502781495f, 0.00514797866f, 0.00307793962f,
                                 0.000913657481f, -0.00103480637f, 0.000326802372f, -5.2828771e-05f, 4.35465427e-06f,
                                 -1.42009128e-07f));
}

}  // namespace qlx
