// The x86 kernels' intrinsics in portable code: SIMDe's, and here the ones that it lacks.
#pragma once

// clang's SSE2 header defines this type, and SIMDe defines it again, differently.
#include <emmintrin.h>
#define __m128bh emulated_m128bh

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/storeu.h>

#include <cstdlib>
#include <cstring>

// The emulated kernels are linked beside the real ones.
#define kAvx2 kEmulatedAvx2
#define kAvxVnni kEmulatedAvxVnni
#define kAvx512Vnni kEmulatedAvx512Vnni
#define kAvx2Grouped kEmulatedAvx2Grouped
#define kAvxVnniGrouped kEmulatedAvxVnniGrouped
#define kAvx512VnniGrouped kEmulatedAvx512VnniGrouped
#define kAmx kEmulatedAmx

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

namespace {

// Like the hardware, this aborts at a tile instruction on a thread that has loaded no configuration.
struct TileUnit {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config;
  union {
    uint8_t bytes[16][64];
    int32_t sums[16][16];
  } tiles[8];

  int get_row_count(int tile) const {
    if (config.palette != 1 || config.rows[tile] == 0 || config.rows[tile] > 16 || config.bytes[tile] > 64)
      std::abort();
    return config.rows[tile];
  }
};
thread_local TileUnit unit;

inline void _tile_loadconfig(const void* config) { std::memcpy(&unit.config, config, sizeof(unit.config)); }
inline void _tile_release() { unit = {}; }
inline void _tile_zero(int tile) { std::memset(&unit.tiles[tile], 0, unit.get_row_count(tile) * 64); }

inline void _tile_loadd(int tile, const void* from, int64_t stride) {
  for (int r = 0; r < unit.get_row_count(tile); ++r)
    std::memcpy(unit.tiles[tile].bytes[r], static_cast<const char*>(from) + r * stride, unit.config.bytes[tile]);
}
inline void _tile_stream_loadd(int tile, const void* from, int64_t stride) { _tile_loadd(tile, from, stride); }

inline void _tile_stored(int tile, void* to, int64_t stride) {
  for (int r = 0; r < unit.get_row_count(tile); ++r)
    std::memcpy(static_cast<char*>(to) + r * stride, unit.tiles[tile].bytes[r], unit.config.bytes[tile]);
}

inline void _tile_dpbusd(int sums, int a, int b) {
  auto& tiles = unit.tiles;
  for (int r = 0, rows = unit.get_row_count(sums), depth = unit.config.bytes[a], columns = unit.config.bytes[sums] / 4;
       r < rows; ++r) {
    for (int k = 0; k < depth; ++k) {
      for (int n = 0; n < columns; ++n) {
        __builtin_add_overflow(tiles[sums].sums[r][n],
                               tiles[a].bytes[r][k] * static_cast<int8_t>(tiles[b].bytes[k / 4][4 * n + k % 4]),
                               &tiles[sums].sums[r][n]);
      }
    }
  }
}

}  // namespace
