// Conversions between float32 and the narrow float formats, as one family.
#pragma once

#include "core/scalar.h"

namespace qlx {

// kLargest is the code of the largest finite value. Where the format has them, infinity comes
// next and the codes above are NaN.
template <int Exponent, int Mantissa, uint32_t Largest, bool HasInfinity>
struct FloatFormat {
  static constexpr int kMantissa = Mantissa, kDropped = 23 - Mantissa, kSignShift = Exponent + Mantissa;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr int kLargestExponent = static_cast<int>(Largest >> Mantissa) - kBias;
  static constexpr uint32_t kLargest = Largest, kOverflow = Largest + HasInfinity;
  static constexpr uint32_t kMagnitudeMask = (1u << kSignShift) - 1;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;
  static constexpr uint32_t kSmallestNormalBits = kRebias + (1u << 23);
};

using BFloat16 = FloatFormat<8, 7, 0x7f7f, true>;
using Float16 = FloatFormat<5, 10, 0x7bff, true>;
using E5M2 = FloatFormat<5, 2, 0x7b, true>;
using E4M3 = FloatFormat<4, 3, 0x7e, false>;
using E2M1 = FloatFormat<2, 1, 0x7, false>;

template <class F>
QLX_INLINE float widen(uint32_t code) {
  if constexpr (F::kRebias == 0) {
    return bits_to_float(code << F::kDropped);
  } else {
    const uint32_t magnitude_code = code & F::kMagnitudeMask;
    // Built from an integer: multiplying a float32 subnormal would trap to microcode.
    const float subnormal =
        static_cast<float>(static_cast<int32_t>(magnitude_code)) * power_of_two(1 - F::kBias - F::kMantissa);
    uint32_t bits =
        magnitude_code < (1u << F::kMantissa) ? float_to_bits(subnormal) : (magnitude_code << F::kDropped) + F::kRebias;
    bits = magnitude_code > F::kLargest ? (magnitude_code > F::kOverflow ? float_to_bits(kNan) : kInfinityBits) : bits;
    return bits_to_float(bits | (code >> F::kSignShift << 31));
  }
}

template <class F>
QLX_INLINE uint32_t add_sign_bit(uint32_t magnitude_code, float x) {
  magnitude_code = get_magnitude_bits(x) > static_cast<int32_t>(kInfinityBits) ? F::kMagnitudeMask : magnitude_code;
  return magnitude_code | (float_to_bits(x) >> 31 << F::kSignShift);
}

// To nearest, ties to even. Overflow gives infinity, or saturates in a format without one.
template <class F>
QLX_INLINE uint32_t narrow(float x) {
  constexpr uint32_t kBelowHalf = (1u << (F::kDropped - 1)) - 1;
  if constexpr (F::kRebias == 0) {
    const uint32_t rounded = (float_to_bits(x) + kBelowHalf + (float_to_bits(x) >> F::kDropped & 1)) >> F::kDropped;
    return x != x ? F::kMagnitudeMask : rounded;
  } else {
    const uint32_t bits = get_magnitude_bits(x);
    const uint32_t normal = (bits - F::kRebias + kBelowHalf + (bits >> F::kDropped & 1)) >> F::kDropped;
    // Adding a float whose ulp is the subnormal step rounds to that step.
    constexpr uint32_t kRoundingBias = F::kSmallestNormalBits + (static_cast<uint32_t>(F::kDropped) << 23);
    const uint32_t subnormal = float_to_bits(bits_to_float(bits) + bits_to_float(kRoundingBias)) - kRoundingBias;
    return add_sign_bit<F>(minimum(bits < F::kSmallestNormalBits ? subnormal : normal, F::kOverflow), x);
  }
}

// Away from zero with probability equal to the dropped fraction. Finite values stay finite.
template <class F>
QLX_INLINE uint32_t narrow_stochastically(float x, uint32_t random) {
  const uint32_t bits = get_magnitude_bits(x);
  uint32_t magnitude_code = (bits - F::kRebias + (random >> (32 - F::kDropped))) >> F::kDropped;
  if constexpr (F::kRebias != 0) {
    constexpr int kFraction = 30 - F::kMantissa;
    const float small = bits_to_float(minimum(bits, F::kSmallestNormalBits));
    const auto fixed_point = static_cast<uint32_t>(static_cast<int32_t>(small * power_of_two(F::kBias + 29)));
    magnitude_code =
        bits < F::kSmallestNormalBits ? (fixed_point + (random >> (32 - kFraction))) >> kFraction : magnitude_code;
  }
  return add_sign_bit<F>(bits == kInfinityBits ? F::kOverflow : minimum(magnitude_code, F::kLargest), x);
}

QLX_INLINE uint32_t mix_hash32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// A pure function of the seed and the position, so threads and devices agree.
QLX_INLINE uint32_t generate_random_bits(uint64_t seed, uint32_t position_high, uint32_t position_low) {
  const uint32_t inner = mix_hash32(static_cast<uint32_t>(seed) + 0x9e3779b9u);
  const uint32_t outer = mix_hash32(static_cast<uint32_t>(seed >> 32) ^ inner) + position_high;
  return mix_hash32(mix_hash32(position_low ^ inner) + outer);
}

}  // namespace qlx
