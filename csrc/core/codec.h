// How each dtype is stored, read as a real number and written from one.
#pragma once

#include "core/dtype.h"
#include "core/float_formats.h"

namespace qlx {

// The last step into an integer type: saturate(round_half_even(x) + zero_point).
struct Saturation {
  int32_t zero_point;
  IntegerRange range;
};

template <DType D, class S, class F = void>
struct Codec {
  using Storage = S;
  using Format = F;
  static constexpr DType kDType = D;
  static constexpr bool kNarrowFloat = !__is_same(F, void);

  template <class Real>
  QLX_INLINE Real decode(S stored) {
    if constexpr (kNarrowFloat) {
      return widen<F>(stored);
    } else {
      return static_cast<Real>(stored);
    }
  }

  // NaN becomes the lowest integer, which symmetric quantization never produces.
  template <class Real>
  QLX_INLINE S encode(Real x, Saturation to) {
    if constexpr (kNarrowFloat) {
      return static_cast<S>(narrow<F>(static_cast<float>(x)));
    } else if constexpr (is_byte_integer(D) && sizeof(Real) == 4) {
      const auto low = static_cast<float>(to.range.low), high = static_cast<float>(to.range.high);
      const auto zero = static_cast<float>(to.zero_point);
      const float bounded = minimum(x > low - zero ? x : low - zero, high - zero);
      return static_cast<S>(float_to_bits(bounded + kIntegerShift) + static_cast<uint32_t>(to.zero_point));
    } else if constexpr (is_integer(D)) {
      const auto low = static_cast<Real>(to.range.low), high = static_cast<Real>(to.range.high);
      const Real shifted = round_half_even(x) + static_cast<Real>(to.zero_point);
      const Real bounded = shifted > low ? shifted : low;
      return static_cast<S>(bounded < high ? static_cast<int32_t>(bounded < high ? bounded : low) : to.range.high);
    } else {
      return static_cast<S>(x);
    }
  }
};

template <class Visitor>
QLX_INLINE void visit_narrow_float(DType dtype, Visitor visit) {
  if (dtype == DType::BF16) visit(Codec<DType::BF16, uint16_t, BFloat16>{});
  if (dtype == DType::F16) visit(Codec<DType::F16, uint16_t, Float16>{});
  if (dtype == DType::E4M3) visit(Codec<DType::E4M3, uint8_t, E4M3>{});
  if (dtype == DType::E5M2) visit(Codec<DType::E5M2, uint8_t, E5M2>{});
}

// The types of tensor data, which are read and written.
template <class Visitor>
QLX_INLINE void visit_data_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::F32:
      return visit(Codec<DType::F32, float>{});
    case DType::I8:
      return visit(Codec<DType::I8, int8_t>{});
    case DType::U8:
      return visit(Codec<DType::U8, uint8_t>{});
    case DType::I32:
      return visit(Codec<DType::I32, int32_t>{});
    default:
      return visit_narrow_float(dtype, visit);
  }
}

// Those, and the types that only scales and zero points have.
template <class Visitor>
QLX_INLINE void visit_readable_type(DType dtype, Visitor visit) {
  switch (dtype) {
#ifndef __SYCL_DEVICE_ONLY__  // Arc GPUs have no float64: see read()
    case DType::F64:
      return visit(Codec<DType::F64, double>{});
#endif
    case DType::I16:
      return visit(Codec<DType::I16, int16_t>{});
    case DType::U16:
      return visit(Codec<DType::U16, uint16_t>{});
    case DType::U32:
      return visit(Codec<DType::U32, uint32_t>{});
    case DType::I64:
    case DType::U64:
      return visit(Codec<DType::I64, int64_t>{});
    default:
      return visit_data_type(dtype, visit);
  }
}

// Without float64 arithmetic, for scales: what is below float32's normal range becomes zero.
QLX_INLINE float double_bits_to_float(uint64_t bits) {
  const auto magnitude_code = static_cast<int64_t>(bits << 1 >> 1);
  const int64_t rounded = (magnitude_code - (int64_t{1023 - 127} << 52) + 0xfffffff + (magnitude_code >> 29 & 1)) >> 29;
  const int64_t finite = rounded < (1 << 23) ? 0 : minimum<int64_t>(rounded, kInfinityBits);
  const uint32_t sign = static_cast<uint32_t>(bits >> 32) & kSignBit;
  return magnitude_code > int64_t{0x7ff} << 52 ? kNan : bits_to_float(static_cast<uint32_t>(finite) | sign);
}

// One element of a type known only at run time.
template <class Real = float>
QLX_INLINE Real read(const void* data, DType dtype, int64_t index) {
#ifdef __SYCL_DEVICE_ONLY__
  if (dtype == DType::F64) return double_bits_to_float(static_cast<const uint64_t*>(data)[index]);
#endif
  Real value = 0;
  visit_readable_type(dtype, [&](auto codec) QLX_LAMBDA {
    using C = decltype(codec);
    value = C::template decode<Real>(static_cast<const typename C::Storage*>(data)[index]);
  });
  return value;
}

QLX_INLINE void write(void* data, DType dtype, int64_t index, float value, Saturation to) {
  visit_data_type(dtype, [&](auto codec) QLX_LAMBDA {
    using C = decltype(codec);
    static_cast<typename C::Storage*>(data)[index] = C::encode(value, to);
  });
}

}  // namespace qlx
