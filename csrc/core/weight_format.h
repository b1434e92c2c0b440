// The weight encodings, listed once. A format and a layout determine every size and offset of a packed weight.
#pragma once

#include "core/dtype.h"
#include "core/float_formats.h"
#include "core/packing.h"

namespace qlx {

// Exported programs hold these numbers inside format codes, so they never change.
enum class ValueType : int32_t { Int8 = 0, Int4 = 1, Fp8E4M3 = 2 };
enum class ZeroPointType : int32_t {
  None = 0,     // w = scale * q, or scale * (q - 8) for int4
  Integer = 1,  // w = scale * (q - zero_point)
  Offset = 2,   // w = scale * q + offset
};

constexpr int32_t kInt4DefaultZeroPoint = 8;

// The default is what `prepack` stores.
struct WeightFormat {
  ValueType value_type = ValueType::Int8;
  int32_t group_size = 0;  // 0: one scale per output channel
  ZeroPointType zero_point_type = ZeroPointType::None;
  DType scale_dtype = DType::F32;
};

// A grouped encoding exists for groups of 32, 64 and 128 with float32, bfloat16 or float16 scales.
// A per-channel encoding has float32 scales.
struct Encoding {
  ValueType value_type;
  bool is_grouped;
  ZeroPointType zero_point_type;
};

constexpr Encoding kEncodings[] = {
    {ValueType::Int8, false, ZeroPointType::None},   {ValueType::Int8, false, ZeroPointType::Integer},
    {ValueType::Int8, true, ZeroPointType::None},    {ValueType::Int8, true, ZeroPointType::Integer},
    {ValueType::Int4, true, ZeroPointType::None},    {ValueType::Int4, true, ZeroPointType::Integer},
    {ValueType::Int4, true, ZeroPointType::Offset},  {ValueType::Fp8E4M3, false, ZeroPointType::None},
    {ValueType::Fp8E4M3, true, ZeroPointType::None},
};

QLX_INLINE bool is_per_channel_int8(const WeightFormat& format) {
  return format.value_type == ValueType::Int8 && format.group_size == 0;
}

// The bytes of `value_count` adjacent values.
QLX_INLINE int64_t get_value_bytes(const WeightFormat& format, int64_t value_count) {
  return format.value_type == ValueType::Int4 ? ceil_div(value_count, 2) : value_count;
}

QLX_INLINE int64_t get_group_count(const WeightFormat& format, int64_t depth) {
  return format.group_size == 0 ? 1 : ceil_div(depth, format.group_size);
}

// Of the portable tensors. DType::Other has a size of 0.
QLX_INLINE DType get_value_dtype(const WeightFormat& format) {
  return format.value_type == ValueType::Int8   ? DType::I8
         : format.value_type == ValueType::Int4 ? DType::U8
                                                : DType::E4M3;
}
QLX_INLINE DType get_zero_point_dtype(const WeightFormat& format) {
  return format.zero_point_type == ZeroPointType::Integer  ? DType::I8
         : format.zero_point_type == ZeroPointType::Offset ? format.scale_dtype
                                                           : DType::Other;
}

// `code` is the stored byte or nibble. `zero_point` is the stored zero point or offset, or 0 if there is none.
QLX_INLINE float dequantize_weight(const WeightFormat& format, uint32_t code, float scale, float zero_point) {
  const float value =
      format.value_type == ValueType::Fp8E4M3 ? widen<E4M3>(code) : static_cast<float>(static_cast<int8_t>(code));
  if (format.zero_point_type == ZeroPointType::Offset) return value * scale + zero_point;
  const bool has_default = format.value_type == ValueType::Int4 && format.zero_point_type == ZeroPointType::None;
  return (value - (has_default ? kInt4DefaultZeroPoint : zero_point)) * scale;
}

// How many int8 activations share a scale; 0 for a whole row. Inputs that are not rotated have outlier
// channels, which small blocks confine.
QLX_INLINE int32_t get_activation_block_size(const WeightFormat& format, bool is_rotated) {
  if (format.group_size == 0 || format.value_type == ValueType::Fp8E4M3) return 0;
  return is_rotated && format.group_size >= 64 ? 64 : 32;
}

// The parts of one packed weight, in bytes. Each part, and each expert of a stack, starts on this boundary.
constexpr int64_t kPackedAlignment = 64;

struct PackedOffsets {
  int64_t values = 0, scales = 0, zero_points = 0;
  int64_t stride = 0;  // between rows of values; in Layout::Panels, between panels
  int64_t byte_count = 0;
  DType zero_point_dtype = DType::Other;
};

}  // namespace qlx
