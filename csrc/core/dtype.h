// The element types that the back ends know, listed once.
#pragma once

#include "core/scalar.h"

// X(enumerator, PyTorch's name, bytes)
#define QLX_DTYPES(X)            \
  X(F32, float32, 4)             \
  X(BF16, bfloat16, 2)           \
  X(F16, float16, 2)             \
  X(F64, float64, 8)             \
  X(I8, int8, 1)                 \
  X(U8, uint8, 1)                \
  X(I16, int16, 2)               \
  X(U16, uint16, 2)              \
  X(I32, int32, 4)               \
  X(U32, uint32, 4)              \
  X(I64, int64, 8)               \
  X(U64, uint64, 8)              \
  X(E4M3, float8_e4m3fn, 1)      \
  X(E5M2, float8_e5m2, 1)        \
  X(E2M1x2, float4_e2m1fn_x2, 1) \
  X(E8M0, float8_e8m0fnu, 1)

namespace qlx {

enum class DType : int32_t {
#define QLX_ENUMERATOR(id, name, bytes) id,
  QLX_DTYPES(QLX_ENUMERATOR)
#undef QLX_ENUMERATOR
      Other
};

QLX_INLINE int64_t get_element_bytes(DType dtype) {
#define QLX_BYTES(id, name, bytes) bytes,
  constexpr int8_t kBytes[] = {QLX_DTYPES(QLX_BYTES) 0};
#undef QLX_BYTES
  return kBytes[static_cast<int>(dtype)];
}

QLX_INLINE constexpr bool is_byte_integer(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }
QLX_INLINE constexpr bool is_integer(DType dtype) { return dtype >= DType::I8 && dtype <= DType::U64; }

struct IntegerRange {
  int32_t low, high;
};

// For the quantized types: int8, uint8 and int32.
QLX_INLINE constexpr IntegerRange get_integer_range(DType dtype) {
  if (dtype == DType::I8) return {-128, 127};
  if (dtype == DType::U8) return {0, 255};
  return {INT32_MIN, INT32_MAX};
}

QLX_INLINE const void* advance(const void* data, DType dtype, int64_t elements) {
  return static_cast<const char*>(data) + elements * get_element_bytes(dtype);
}
QLX_INLINE void* advance(void* data, DType dtype, int64_t elements) {
  return static_cast<char*>(data) + elements * get_element_bytes(dtype);
}

}  // namespace qlx
