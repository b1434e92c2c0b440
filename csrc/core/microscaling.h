// OCP microscaling: 32 narrow floats share one power-of-two scale, stored as an e8m0 exponent.
#pragma once

#include "core/dtype.h"
#include "core/float_formats.h"

namespace qlx {

constexpr int kMxBlock = 32;
constexpr int32_t kMxNanScale = 255;

// From the block's largest get_magnitude_bits(), rounding its exponent down.
template <class F>
QLX_INLINE int32_t compute_mx_scale_code(int32_t largest) {
  const int32_t code = maximum((largest >> 23) - F::kLargestExponent, 0);
  return largest > static_cast<int32_t>(kInfinityBits) ? kMxNanScale : code;
}

// Code 0 divides by 2^-126 like code 1, as in torchao, to avoid subnormal scales.
QLX_INLINE float decode_mx_inverse_scale(int32_t code) {
  return code == kMxNanScale ? 0.f : power_of_two(127 - maximum(code, 1));
}

QLX_INLINE float decode_mx_scale(int32_t code) {
  return code == kMxNanScale ? kNan : code == 0 ? 0x1p-127f : power_of_two(code - 127);
}

template <class F>
QLX_INLINE uint32_t narrow_saturating(float scaled) {
  const float largest = widen<F>(F::kLargest);
  return narrow<F>(clamp(scaled, -largest, largest));
}

// Two e2m1 values share a byte, the first in the low half.
template <class F>
constexpr int kValuesPerByte = F::kSignShift == 3 ? 2 : 1;

template <class F>
QLX_INLINE uint8_t encode_mx_byte(const float* scaled) {
  if constexpr (kValuesPerByte<F> == 2)
    return static_cast<uint8_t>(narrow_saturating<F>(scaled[0]) | narrow_saturating<F>(scaled[1]) << 4);
  return static_cast<uint8_t>(narrow_saturating<F>(scaled[0]));
}

template <class F>
QLX_INLINE void decode_mx_byte(uint32_t byte, float* values) {
  if constexpr (kValuesPerByte<F> == 2) values[1] = widen<F>(byte >> 4);
  values[0] = widen<F>(kValuesPerByte<F> == 2 ? byte & 15 : byte);
}

template <class Visitor>
QLX_INLINE void visit_mx_format(DType dtype, Visitor visit) {
  if (dtype == DType::E4M3) visit(E4M3{});
  if (dtype == DType::E5M2) visit(E5M2{});
  if (dtype == DType::E2M1x2) visit(E2M1{});
}

}  // namespace qlx
