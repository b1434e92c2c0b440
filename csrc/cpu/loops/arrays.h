// The scalar numerics, applied to arrays.
#pragma once

#include "core/derivatives.h"
#include "cpu/loops.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace qlx::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

// GCC does not vectorise float16 conversions to the instructions that x86 has for them.
// These return how many elements they converted.
#ifdef __F16C__
inline int64_t decode_in_hardware(const uint16_t* from, int64_t count, float zero_point, float scale, float* to) {
  for (int64_t i = 0; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(
        to + i, (_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))) - zero_point) * scale);
  }
  return count / 8 * 8;
}

inline int64_t encode_in_hardware(const float* from, int64_t count, float scale, uint16_t* to) {
  for (int64_t i = 0; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i) * scale, _MM_FROUND_TO_NEAREST_INT));
  }
  return count / 8 * 8;
}
#endif
inline int64_t decode_in_hardware(...) { return 0; }
inline int64_t encode_in_hardware(...) { return 0; }

// to = (from - zero_point) * scale
template <class Real>
void decode(const void* from, DType dtype, int64_t stride, int64_t count, Real* __restrict to, Real zero_point = 0,
            Real scale = 1) {
  visit_readable_type(dtype, [&](auto codec) QLX_LAMBDA {
    using C = decltype(codec);
    const auto* stored = static_cast<const typename C::Storage*>(from);
    const auto decode_at = [&](int64_t offset)
                               QLX_LAMBDA { return (C::template decode<Real>(stored[offset]) - zero_point) * scale; };
    if (stride == 1) {
      const int64_t converted_count =
          C::kDType == DType::F16 ? decode_in_hardware(stored, count, zero_point, scale, to) : 0;
      for (int64_t i = converted_count; i < count; ++i) to[i] = decode_at(i);
    } else if (stride == 0) {
      const Real broadcast_value = decode_at(0);
      for (int64_t i = 0; i < count; ++i) to[i] = broadcast_value;
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = decode_at(i * stride);
    }
  });
}

// The elements as floats: in place if they are contiguous float32, else in `buffer`.
QLX_INLINE const float* view_as_floats(const void* from, DType dtype, int64_t stride, int64_t count, float* buffer) {
  if (dtype == DType::F32 && stride == 1) return static_cast<const float*>(from);
  decode(from, dtype, stride, count, buffer);
  return buffer;
}

QLX_INLINE const float* view_as_floats(const StridedOperand& values, int64_t first, int64_t count, float* buffer) {
  if (!values.data) return view_as_floats(&values.number, DType::F32, 0, count, buffer);
  return view_as_floats(advance(values.data, values.dtype, first * values.stride), values.dtype, values.stride, count,
                        buffer);
}

// to = from * scale, rounded and saturated
template <class Real>
void encode(const Real* __restrict from, int64_t count, void* to, DType dtype, Real scale, Saturation saturation) {
  visit_data_type(dtype, [&](auto codec) QLX_LAMBDA {
    using C = decltype(codec);
    auto* __restrict stored = static_cast<typename C::Storage*>(to);
    const int64_t converted_count = C::kDType == DType::F16 ? encode_in_hardware(from, count, scale, stored) : 0;
    for (int64_t i = converted_count; i < count; ++i) stored[i] = C::encode(from[i] * scale, saturation);
  });
}

// For `row_count` rows of `count` values. `from` and `to` may be the same.
inline void apply_function(Function function, float scale, const float* from, int64_t from_stride, float* to,
                           int64_t to_stride, int64_t row_count, int64_t count) {
  visit_function(function, [&](auto f) QLX_LAMBDA {
    for (int64_t r = 0; r < row_count; ++r, from += from_stride, to += to_stride) {
      QLX_IVDEP
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) to[i] = scale * f(from[i]);
    }
  });
}

QLX_INLINE int32_t find_max_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = maximum(largest, get_magnitude_bits(values[i]));
  return largest;
}

}  // namespace
}  // namespace qlx::cpu
