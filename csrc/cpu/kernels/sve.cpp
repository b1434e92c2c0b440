// SVE at any vector length: 4 rows by one vector of channels from each of 4 panels.
#include <arm_sve.h>

#include "cpu/tile.h"

namespace qlx::cpu {
namespace {

// SVE vectors have no size, so they form tuples and not arrays.
QLX_INLINE svint32x4_t accumulate(svint32x4_t sums, const uint8_t* activations, svint8x4_t w) {
  int32_t packed_bytes;
  __builtin_memcpy(&packed_bytes, activations, sizeof(packed_bytes));
  const svint8_t a = svreinterpret_s8(svdup_s32(packed_bytes));
  return svcreate4(svdot(svget4(sums, 0), a, svget4(w, 0)), svdot(svget4(sums, 1), a, svget4(w, 1)),
                   svdot(svget4(sums, 2), a, svget4(w, 2)), svdot(svget4(sums, 3), a, svget4(w, 3)));
}

QLX_INLINE void store(svbool_t lanes, int32_t* to, svint32x4_t sums) {
  svst1(lanes, to, svget4(sums, 0));
  svst1(lanes, to + kPanelWidth, svget4(sums, 1));
  svst1(lanes, to + 2 * kPanelWidth, svget4(sums, 2));
  svst1(lanes, to + 3 * kPanelWidth, svget4(sums, 3));
}

// Rows and panels that the tile lacks repeat its last one.
template <int Rows>
void multiply_block(const Tile& tile, int64_t row, int64_t channel, Prefetch& prefetch) {
  const svbool_t lanes = svwhilelt_b32(channel, kPanelWidth),
                 bytes = svwhilelt_b8(channel * kDepthGroup, kPanelGroupBytes);
  const uint8_t* a[4];
  const int8_t* w[4];
  for (int i = 0; i < 4; ++i) {
    a[i] = get_row(tile, minimum(row + i, tile.row_count - 1));
    w[i] = get_panel(tile, minimum<int64_t>(i, tile.panel_count - 1)) + channel * kDepthGroup;
  }
  const svint32_t zero = svdup_s32(0);
  svint32x4_t s0 = svcreate4(zero, zero, zero, zero), s1 = s0, s2 = s0, s3 = s0;
  for (int64_t block = 0, from = 0; block < count_depth_blocks(tile); ++block) {
    advance_prefetch(prefetch);
    for (int64_t k = 0; k < kDepthBlock; k += kDepthGroup, from += kPanelGroupBytes) {
      const int64_t offset = block * kDepthBlock + k;
      const svint8x4_t weights = svcreate4(svld1(bytes, w[0] + from), svld1(bytes, w[1] + from),
                                           svld1(bytes, w[2] + from), svld1(bytes, w[3] + from));
      s0 = accumulate(s0, a[0] + offset, weights);
      if constexpr (Rows == 1) continue;
      s1 = accumulate(s1, a[1] + offset, weights);
      s2 = accumulate(s2, a[2] + offset, weights);
      s3 = accumulate(s3, a[3] + offset, weights);
    }
  }
  int32_t* out = tile.products + row * kTileColumns + channel;
  store(lanes, out, s0);
  store(lanes, out + kTileColumns, s1);
  store(lanes, out + 2 * kTileColumns, s2);
  store(lanes, out + 3 * kTileColumns, s3);
}

void multiply(const Tile& tile) {
  const auto lanes = static_cast<int64_t>(svcntw());
  Prefetch prefetch =
      schedule_prefetch(tile, ceil_div(tile.row_count, 4) * ceil_div(kPanelWidth, lanes) * count_depth_blocks(tile));
  for (int64_t row = 0; row < tile.row_count; row += 4) {
    for (int64_t channel = 0; channel < kPanelWidth; channel += lanes) {
      (tile.row_count - row == 1 ? multiply_block<1> : multiply_block<4>)(tile, row, channel, prefetch);
    }
  }
}

}  // namespace

extern const MicroKernel kSve{multiply, 48, DType::I8, 64};

}  // namespace qlx::cpu
