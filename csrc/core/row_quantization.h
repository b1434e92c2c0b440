// The arithmetic that turns a float row into int8: normalization, rotation and the row's scale.
#pragma once

#include "core/problems.h"

namespace qlx {

constexpr float kMaxQuantizedMagnitude = 127.f;

// A row with an extreme magnitude is multiplied by a power of two before the prologue, so that neither its mean, its
// rotation nor the inverse of its scale leaves float32's normal range. `largest` is the row's largest
// get_magnitude_bits() after the factors. Rows that need no prescale give the same result with one.
constexpr float kRangeShift = 0x1p64f;

QLX_INLINE bool is_extreme(int32_t largest, int32_t exponent) {
  return largest < (127 - exponent) << 23 || largest > (127 + exponent) << 23;
}

QLX_INLINE float get_row_prescale(int32_t largest) {
  return !is_extreme(largest, 48) ? 1.f : largest > 127 << 23 ? 1.f / kRangeShift : kRangeShift;
}

// scale = value * multiplier. In (sum * value) * weight_scale * multiplier, an intermediate result overflows or
// underflows only if the final one does.
struct SplitScale {
  float value, multiplier;
};

QLX_INLINE SplitScale split_scale(float scale) {
  const int32_t bits = get_magnitude_bits(scale);
  const float prescale = is_extreme(bits, 64) ? get_row_prescale(bits) : 1.f;
  return {scale * prescale, 1.f / prescale};
}

// `value` dequantizes to the row's own units, and may be subnormal. `inverse` quantizes the prescaled row.
struct RowScale {
  float value, inverse;
};

// `largest` is the largest get_magnitude_bits() of the prescaled and transformed row. A row that is not finite gets
// a NaN scale, which propagates to each of its results and to no other row's. A static scale takes no prescale.
QLX_INLINE RowScale compute_row_scale(const Activations& in, int64_t row, int32_t largest, float prescale = 1) {
  constexpr auto kInfinite = static_cast<int32_t>(kInfinityBits);
  if (!in.dynamic) {
    const float given = read_value(in.scale, row);
    return {largest > kInfinite ? kNan : given, in.scale.data ? 1.f / given : in.inverse_scale};
  }
  if (largest == 0) return {1.f, 1.f};
  const float exact = largest < kInfinite ? bits_to_float(largest) / kMaxQuantizedMagnitude : kNan;
  float scale = exact * (1.f / prescale);
  // A subnormal scale is rounded up, so that the largest value does not saturate.
  if (scale * prescale < exact) scale = bits_to_float(float_to_bits(scale) + 1);
  return {scale, 1.f / (scale * prescale)};
}

// For one block of a prescaled row. The caller marks a row that is not finite.
QLX_INLINE RowScale compute_block_scale(int32_t largest) {
  const float scale = maximum(bits_to_float(largest) / kMaxQuantizedMagnitude, kSmallestNormal);
  return {scale, 1.f / scale};
}

// Weight-only accuracy on integer kernels: x / scale = first term + second term / kSecondTermFactor, both int8.
constexpr float kSecondTermFactor = 256.f;

QLX_INLINE float compute_second_term(float scaled) {
  return (scaled - ((scaled + kIntegerShift) - kIntegerShift)) * kSecondTermFactor;
}

QLX_INLINE float compute_inverse_deviation(float sum_of_squares, int64_t count, float epsilon) {
  return 1.f / __builtin_sqrtf(sum_of_squares / static_cast<float>(count) + epsilon);
}

// Each whole block of 64 values is multiplied by fixed signs and by the Hadamard matrix over 8.
// That is orthogonal, so it cancels between activations and weights, and it spreads an outlier
// over its block. The signs keep a row's mean from concentrating in one element. Saved weights depend
// on these two constants.
constexpr int kRotationBlock = 64;
constexpr uint64_t kRotationSigns = 0x6a09e667f3bcc908;

QLX_INLINE constexpr float get_rotation_factor(int position) {
  return (kRotationSigns >> position & 1) ? -0.125f : 0.125f;
}

// Value i of the block is lane i % kWidth of block[i / kWidth]. `Lanes` is a CPU vector or a GPU
// sub-group; its butterfly<D>(v) gives a + b in the lower and a - b in the upper of lanes D apart.
template <class Lanes, class Vector>
QLX_INLINE void apply_hadamard(Lanes lanes, Vector* block) {
  constexpr int kVectors = kRotationBlock / Lanes::kWidth;
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) {
    block[i] = lanes.template butterfly<2>(lanes.template butterfly<1>(block[i]));
    if constexpr (Lanes::kWidth > 4) block[i] = lanes.template butterfly<4>(block[i]);
    if constexpr (Lanes::kWidth > 8) block[i] = lanes.template butterfly<8>(block[i]);
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      if (i & distance) continue;
      const Vector low = block[i], high = block[i + distance];
      block[i] = low + high;
      block[i + distance] = low - high;
    }
  }
}

}  // namespace qlx
