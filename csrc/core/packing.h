// The packed weight layouts, and how a packed tensor's shape records its layout, N and K.
#pragma once

#include "core/scalar.h"

namespace qlx {

constexpr int64_t kMaxDepth = 65536, kMaxDepthWithWeightZeroPoints = 32768;
constexpr int64_t kPanelWidth = 16, kDepthGroup = 4, kDepthBlock = 64;

// The value is the rank of the packed tensor, whose shape is [N, row bytes, 1, ...].
enum class Layout : int32_t {
  Plain = 2,       // not packed: [K, N] with any strides
  Panels = 3,      // CPU: panels of [K / 4][16 channels][4], then each channel's sum as int32
  PaddedRows = 4,  // XPU: [N][row stride]
  Rows = 5,        // any other device: [N][K]
};

QLX_INLINE int64_t get_padded_depth(int64_t k) { return round_up(k, kDepthBlock); }
QLX_INLINE int64_t get_panel_bytes(int64_t k) { return get_padded_depth(k) * kPanelWidth; }
QLX_INLINE int64_t get_channel_sums_offset(int64_t n, int64_t k) {
  return ceil_div(n, kPanelWidth) * get_panel_bytes(k);
}
QLX_INLINE int64_t get_panels_layout_bytes(int64_t n, int64_t k) {
  return get_channel_sums_offset(n, k) + round_up(n, kPanelWidth) * 4;
}

// An odd number of cache lines, so that rows are distributed over cache sets and memory channels.
QLX_INLINE int64_t get_padded_row_stride(int64_t k) { return get_padded_depth(k) | kDepthBlock; }

// Different for every K, so that the shape determines K: the depth padding is added once more.
QLX_INLINE int64_t get_packed_row_bytes(Layout layout, int64_t n, int64_t k) {
  if (layout == Layout::Rows || n == 0) return k;
  const int64_t needed =
      layout == Layout::Panels ? ceil_div(get_panels_layout_bytes(n, k), n) : get_padded_depth(k) + kDepthBlock;
  return needed + get_padded_depth(k) - k;
}

// The K that gives `row_bytes`, or -1.
QLX_INLINE int64_t find_packed_depth(Layout layout, int64_t n, int64_t row_bytes) {
  if (layout == Layout::Rows || n == 0) return row_bytes <= kMaxDepth ? row_bytes : -1;
  for (int64_t padded = 0; padded <= kMaxDepth; padded += kDepthBlock) {
    const int64_t padding = row_bytes - get_packed_row_bytes(layout, n, padded);
    if (padding < kDepthBlock) return padding >= 0 && padding <= padded ? padded - padding : -1;
  }
  return -1;
}

}  // namespace qlx
