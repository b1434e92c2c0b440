// AMX: 32 rows by 32 channels in four tile registers, or 16 by 64 when rows are few.
#include "cpu/kernels/x86_intrinsics.h"
#include "cpu/tile.h"

namespace qlx::cpu {

extern const MicroKernel kAvx512Vnni;

namespace {

constexpr int64_t kProductStride = kTileColumns * sizeof(int32_t);

// Palette 1, with all eight registers at 16 rows of 64 bytes.
struct alignas(64) TileConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kConfig;

void load_tile_config() { _tile_loadconfig(&kConfig); }
void release_tiles() { _tile_release(); }

QLX_INLINE void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// With an odd number of panels, the last is computed twice.
void multiply_two_groups(const Tile& tile, int64_t panel, Prefetch& prefetch) {
  const uint8_t* upper = get_row(tile, 0);
  const uint8_t* lower = get_row(tile, kRowGranule);
  const int8_t *left = get_panel(tile, panel), *right = get_panel(tile, minimum(panel + 1, tile.panel_count - 1));
  clear_sums();
  for (int64_t offset = 0, end = count_depth_blocks(tile) * kPanelBlockBytes; offset < end;
       offset += kPanelBlockBytes) {
    _tile_loadd(4, upper + offset / kPanelWidth, tile.row_stride);
    _tile_stream_loadd(6, left + offset, kPanelGroupBytes);
    _tile_dpbusd(0, 4, 6);
    _tile_stream_loadd(7, right + offset, kPanelGroupBytes);
    _tile_dpbusd(1, 4, 7);
    _tile_loadd(5, lower + offset / kPanelWidth, tile.row_stride);
    _tile_dpbusd(2, 5, 6);
    _tile_dpbusd(3, 5, 7);
    advance_prefetch(prefetch);
  }
  int32_t* out = tile.products + panel * kPanelWidth;
  _tile_stored(0, out, kProductStride);
  _tile_stored(1, out + kPanelWidth, kProductStride);
  _tile_stored(2, out + kRowGranule * kTileColumns, kProductStride);
  _tile_stored(3, out + kRowGranule * kTileColumns + kPanelWidth, kProductStride);
}

void multiply_one_group(const Tile& tile) {
  const uint8_t* rows = get_row(tile, 0);
  const int8_t* w[4];
  for (int i = 0; i < 4; ++i) w[i] = get_panel(tile, minimum<int64_t>(i, tile.panel_count - 1));
  Prefetch prefetch = schedule_prefetch(tile, count_depth_blocks(tile));
  clear_sums();
  for (int64_t block = 0; block < count_depth_blocks(tile); ++block) {
    const int64_t offset = block * kPanelBlockBytes;
    _tile_loadd(4, rows + block * kDepthBlock, tile.row_stride);
    _tile_stream_loadd(5, w[0] + offset, kPanelGroupBytes);
    _tile_dpbusd(0, 4, 5);
    _tile_stream_loadd(6, w[1] + offset, kPanelGroupBytes);
    _tile_dpbusd(1, 4, 6);
    _tile_stream_loadd(7, w[2] + offset, kPanelGroupBytes);
    _tile_dpbusd(2, 4, 7);
    _tile_stream_loadd(5, w[3] + offset, kPanelGroupBytes);
    _tile_dpbusd(3, 4, 5);
    advance_prefetch(prefetch);
  }
  _tile_stored(0, tile.products, kProductStride);
  _tile_stored(1, tile.products + kPanelWidth, kProductStride);
  _tile_stored(2, tile.products + 2 * kPanelWidth, kProductStride);
  _tile_stored(3, tile.products + 3 * kPanelWidth, kProductStride);
}

void multiply(const Tile& tile) {
  // At this many rows AVX-512 is limited by memory bandwidth too, and avoids the tile unit's start-up latency.
  if (tile.row_count <= 2) return kAvx512Vnni.multiply(tile);
  if (tile.row_count <= kRowGranule) return multiply_one_group(tile);
  Prefetch prefetch = schedule_prefetch(tile, ceil_div(tile.panel_count, 2) * count_depth_blocks(tile));
  for (int64_t panel = 0; panel < tile.panel_count; panel += 2) multiply_two_groups(tile, panel, prefetch);
}

}  // namespace

extern const MicroKernel kAmx{multiply, 2 * kRowGranule, DType::U8, 700, load_tile_config, release_tiles};

}  // namespace qlx::cpu
