// Where the parts of a packed weight are, for each layout. Exported programs hold packed bytes, so these never change.
#pragma once

#include "core/xpu_layout.h"

namespace qlx {

// A per-channel format has `prepack`'s panels and channel sums, followed by scales [N] and zero points [N].
// With groups each panel is self-contained, so that a kernel reads one stream, and the offsets count from
// the panel's start: scales [G][16], zero points [G][16], then values [K / 4][16][4]. An int4 byte holds depth k in
// its low nibble and k + 4 in its high nibble: [K / 8][16][4]. Grouped int8 is stored unsigned, and fp8 as [K][16].
constexpr int32_t kGroupedInt8Bias = 128;

QLX_INLINE PackedOffsets get_cpu_offsets(const WeightFormat& format, int64_t channel_count, int64_t depth) {
  const bool is_interleaved = format.group_size != 0;
  const int64_t scale_count =
      is_interleaved ? kPanelWidth * get_group_count(format, depth) : round_up(channel_count, kPanelWidth);
  PackedOffsets offsets;
  offsets.zero_point_dtype = get_zero_point_dtype(format);
  offsets.scales = is_interleaved ? 0 : get_panels_layout_bytes(channel_count, depth);
  offsets.zero_points = offsets.scales + scale_count * get_element_bytes(format.scale_dtype);
  const int64_t end =
      round_up(offsets.zero_points + scale_count * get_element_bytes(offsets.zero_point_dtype), kPackedAlignment);
  offsets.values = is_interleaved ? end : 0;
  offsets.stride = offsets.values + get_value_bytes(format, get_panel_bytes(depth));
  offsets.byte_count = is_interleaved ? ceil_div(channel_count, kPanelWidth) * offsets.stride : end;
  return offsets;
}

// The three portable tensors, one after another.
QLX_INLINE PackedOffsets get_reference_offsets(const WeightFormat& format, int64_t channel_count, int64_t depth) {
  const int64_t scale_count = channel_count * get_group_count(format, depth);
  PackedOffsets offsets;
  offsets.zero_point_dtype = get_zero_point_dtype(format);
  offsets.stride = get_value_bytes(format, depth);
  offsets.scales = round_up(channel_count * offsets.stride, kPackedAlignment);
  offsets.zero_points =
      offsets.scales + round_up(scale_count * get_element_bytes(format.scale_dtype), kPackedAlignment);
  offsets.byte_count =
      offsets.zero_points + round_up(scale_count * get_element_bytes(offsets.zero_point_dtype), kPackedAlignment);
  return offsets;
}

QLX_INLINE PackedOffsets get_packed_offsets(Layout layout, const WeightFormat& format, int64_t channel_count,
                                            int64_t depth) {
  return layout == Layout::Panels       ? get_cpu_offsets(format, channel_count, depth)
         : layout == Layout::PaddedRows ? get_xpu_offsets(format, channel_count, depth)
                                        : get_reference_offsets(format, channel_count, depth);
}

}  // namespace qlx
