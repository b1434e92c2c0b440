// Layout::PaddedRows, which oneDNN reads in place: values [N][row stride], scales [G][N], zero points [G][N].
#pragma once

#include "core/weight_format.h"

namespace qlx {

// oneDNN accepts only whole groups.
QLX_INLINE int64_t round_up_to_groups(const WeightFormat& format, int64_t depth) {
  return format.group_size == 0 ? depth : round_up(depth, format.group_size);
}

// A stored byte is the portable one XOR this. Symmetric int4 becomes signed, which saves oneDNN the zero point.
QLX_INLINE uint32_t get_xpu_xor_mask(const WeightFormat& format) {
  return format.value_type == ValueType::Int4 && format.zero_point_type == ZeroPointType::None ? 0x88 : 0;
}

QLX_INLINE PackedOffsets get_xpu_offsets(const WeightFormat& format, int64_t channel_count, int64_t depth) {
  const int64_t scale_count = channel_count * get_group_count(format, depth);
  PackedOffsets offsets;
  offsets.zero_point_dtype = get_zero_point_dtype(format);
  offsets.stride = get_padded_row_stride(get_value_bytes(format, round_up_to_groups(format, depth)));
  offsets.scales = channel_count * offsets.stride;
  offsets.zero_points =
      offsets.scales + round_up(scale_count * get_element_bytes(format.scale_dtype), kPackedAlignment);
  offsets.byte_count =
      offsets.zero_points + round_up(scale_count * get_element_bytes(offsets.zero_point_dtype), kPackedAlignment);
  return offsets;
}

}  // namespace qlx
