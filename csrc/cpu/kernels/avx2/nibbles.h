// For few rows: vpmaddubsw cannot saturate on 4-bit operands.
#pragma once

#include "cpu/kernels/avx2/vectors.h"

namespace qlx::cpu {
namespace {

// Eight pairs of 15 * 128 fit int16.
constexpr int kNibbleSteps = 8;
// The hardware prefetcher restarts at each page and panel. This distance makes decoding 10% faster on Zen 3.
constexpr int64_t kPrefetchDistance = 1024;

template <int Panels>
void multiply_row(const Tile& tile, int64_t row, int64_t panel, Prefetch& prefetch) {
  constexpr int kVectors = 2 * Panels;
  const uint8_t* activations = get_row(tile, row);
  const int8_t* weights = get_panel(tile, panel);
  const int64_t panel_stride = count_depth_blocks(tile) * kPanelBlockBytes;
  const int8_t* end = weights + panel_stride;
  Sums sums[kVectors] = {};
  for (int64_t block = 0; block < count_depth_blocks(tile); ++block, activations += kDepthBlock) {
    advance_prefetch(prefetch);
    for (int k = 0; k < kDepthBlock; k += kNibbleSteps * kDepthGroup) {
      // Near the end of the panels, the prefetches move on to the next ones.
      const int64_t distance = kPrefetchDistance + (weights + kPrefetchDistance >= end) * (Panels - 1) * panel_stride;
      Words low[kVectors] = {}, high[kVectors] = {};
#pragma GCC unroll 8
      for (int i = 0; i < kNibbleSteps; ++i, weights += kPanelGroupBytes) {
        for (int p = 0; p < Panels; ++p) __builtin_prefetch(weights + p * panel_stride + distance);
        const Words a = broadcast(activations + k + i * kDepthGroup), a_low = a & 0x0f0f, a_high = a >> 4 & 0x0f0f;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const __m256i w = load(weights + v / 2 * panel_stride + v % 2 * sizeof(w));
          pin_to_register(low[v] += Words(_mm256_maddubs_epi16(__m256i(a_low), w)));
          pin_to_register(high[v] += Words(_mm256_maddubs_epi16(__m256i(a_high), w)));
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[v] += multiply_add_words(low[v], Words{} + 1) + multiply_add_words(high[v], Words{} + 16);
    }
  }
  __builtin_memcpy(tile.products + row * kTileColumns + panel * kPanelWidth, sums, sizeof(sums));
}

void multiply_by_nibbles(const Tile& tile) {
  Prefetch prefetch =
      schedule_prefetch(tile, tile.row_count * ceil_div(tile.panel_count, 2) * count_depth_blocks(tile));
  for (int64_t panel = 0; panel < tile.panel_count; panel += 2) {
    for (int64_t row = 0; row < tile.row_count; ++row)
      (panel + 1 < tile.panel_count ? multiply_row<2> : multiply_row<1>)(tile, row, panel, prefetch);
  }
}

}  // namespace
}  // namespace qlx::cpu
