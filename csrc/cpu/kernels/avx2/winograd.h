// For many rows of any values: Winograd's inner product in int16.
#pragma once

#include "cpu/kernels/avx2/vectors.h"

namespace qlx::cpu {
namespace {

// a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1: one product for two, less a term that
// depends only on the row and one that depends only on the channel.
constexpr int kRows = 4, kSliceBlocks = 4, kGroupsPerBlock = kDepthBlock / kDepthGroup;

struct WideRows {
  struct {
    uint32_t even[kRows][kGroupsPerBlock], odd[kRows][kGroupsPerBlock];
  } block_count[kSliceBlocks];
  uint32_t terms[kRows];
};

struct WidePanel {
  struct {
    Words even[2], odd[2];
  } groups[kSliceBlocks * kGroupsPerBlock];
  Sums terms[2];
};

void widen_rows(const Tile& tile, int64_t row, int64_t first_block, int64_t block_count, WideRows& wide) {
  for (int r = 0; r < kRows; ++r) {
    const uint8_t* from = get_row(tile, minimum(row + r, tile.row_count - 1));
    Sums term = {};
    for (int64_t b = 0; b < block_count; ++b) {
      for (int half = 0; half < 2; ++half) {
        const auto a = Words(load(from + (first_block + b) * kDepthBlock + half * sizeof(Words)));
        const Words even = a & 0xff, odd = a >> 8;
        __builtin_memcpy(&wide.block_count[b].even[r][8 * half], &even, sizeof(even));
        __builtin_memcpy(&wide.block_count[b].odd[r][8 * half], &odd, sizeof(odd));
        term += multiply_add_words(even, odd);
      }
    }
    wide.terms[r] = term[0] + term[1] + term[2] + term[3] + term[4] + term[5] + term[6] + term[7];
  }
}

void widen_panel(const int8_t* from, int64_t block_count, WidePanel& wide) {
  Sums terms[2] = {};
  for (int64_t g = 0; g < block_count * kGroupsPerBlock; ++g) {
    for (int v = 0; v < 2; ++v, from += sizeof(Words)) {
      const auto even = Words(_mm256_srai_epi16(_mm256_slli_epi16(load(from), 8), 8));
      const auto odd = Words(_mm256_srai_epi16(load(from), 8));
      wide.groups[g].even[v] = even;
      wide.groups[g].odd[v] = odd;
      terms[v] += multiply_add_words(even, odd);
    }
  }
  __builtin_memcpy(wide.terms, terms, sizeof(terms));
}

void accumulate_slice(const WideRows& a, const WidePanel& w, int64_t block_count, bool first, int32_t* out) {
  Sums sums[kRows][2];
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kRows; ++i) {
    const Sums previous = first ? Sums{} : Sums(load(out + i / 2 * kTileColumns + i % 2 * 8));
    sums[i / 2][i % 2] = previous - w.terms[i % 2] - a.terms[i / 2];
  }
  for (int64_t b = 0; b < block_count; ++b) {
#pragma GCC unroll 4
    for (int g = 0; g < kGroupsPerBlock; ++g) {
      const auto group = w.groups[b * kGroupsPerBlock + g];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Words even = broadcast(&a.block_count[b].even[r][g]), odd = broadcast(&a.block_count[b].odd[r][g]);
        pin_to_register(sums[r][0] += multiply_add_words(even + group.odd[0], odd + group.even[0]));
        pin_to_register(sums[r][1] += multiply_add_words(even + group.odd[1], odd + group.even[1]));
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kRows; ++i) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i / 2 * kTileColumns + i % 2 * 8),
                        __m256i(sums[i / 2][i % 2]));
  }
}

void multiply_by_winograd(const Tile& tile) {
  WideRows rows[kMaxTileRows / kRows];
  WidePanel panel;
  const int64_t row_block_count = ceil_div(tile.row_count, kRows), total_block_count = count_depth_blocks(tile);
  Prefetch prefetch =
      schedule_prefetch(tile, row_block_count * tile.panel_count * ceil_div(total_block_count, kSliceBlocks));
  for (int64_t block = 0; block < total_block_count; block += kSliceBlocks) {
    const int64_t block_count = minimum<int64_t>(kSliceBlocks, total_block_count - block);
    for (int64_t q = 0; q < row_block_count; ++q) widen_rows(tile, q * kRows, block, block_count, rows[q]);
    for (int64_t p = 0; p < tile.panel_count; ++p) {
      widen_panel(get_panel(tile, p) + block * kPanelBlockBytes, block_count, panel);
      for (int64_t q = 0; q < row_block_count; ++q) {
        advance_prefetch(prefetch);
        accumulate_slice(rows[q], panel, block_count, block == 0,
                         tile.products + q * kRows * kTileColumns + p * kPanelWidth);
      }
    }
  }
}

}  // namespace
}  // namespace qlx::cpu
