// The tile of every instruction set that has a four-byte dot product. `Isa` gives its Vector of
// kLanes sums, load, broadcast, dot and store, and how many Vectors may accumulate at once.
#pragma once

#include "cpu/tile.h"

namespace qlx::cpu {
namespace {

template <class Isa, int Rows, int Panels>
__attribute__((noinline)) void multiply_dot_block(const Tile& tile, int64_t row, int64_t panel,
                                                  Prefetch& shared_prefetch) {
  constexpr int kPerPanel = kPanelWidth / Isa::kLanes, kVectors = Panels * kPerPanel;
  typename Isa::Vector sums[Rows][kVectors] = {};
  const uint8_t* rows[Rows];
  const int8_t* panels[Panels];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) rows[r] = get_row(tile, row + r);
#pragma GCC unroll 4
  for (int p = 0; p < Panels; ++p) panels[p] = get_panel(tile, panel + p);

  // With a constant count, every address is a register plus a constant.
  const auto accumulate = [&](int groups) QLX_LAMBDA {
#pragma GCC unroll 16
    for (int group = 0; group < groups; ++group) {
      typename Isa::Vector w[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v)
        w[v] = Isa::load(panels[v / kPerPanel] + group * kPanelGroupBytes + v % kPerPanel * sizeof(w[0]));
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        int32_t packed_bytes;
        __builtin_memcpy(&packed_bytes, rows[r] + group * kDepthGroup, sizeof(packed_bytes));
        const typename Isa::Vector a = Isa::broadcast(packed_bytes);
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::dot(sums[r][v], a, w[v]);
      }
    }
#pragma GCC unroll 8
    for (auto& pointer : rows) pointer += groups * kDepthGroup;
#pragma GCC unroll 4
    for (auto& pointer : panels) pointer += groups * kPanelGroupBytes;
  };
  Prefetch prefetch = shared_prefetch;
  int64_t remaining = tile.depth;
  for (; remaining >= kDepthBlock; remaining -= kDepthBlock) {
    advance_prefetch(prefetch);
    accumulate(kDepthBlock / kDepthGroup);
  }
  for (; remaining > 0; remaining -= kDepthGroup) accumulate(1);

  shared_prefetch = prefetch;
  int32_t* out = tile.products + row * kTileColumns + panel * kPanelWidth;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) Isa::store(out + r * kTileColumns + v * Isa::kLanes, sums[r][v]);
  }
}

constexpr int kDotRows = 6;

// Fewer rows leave registers for more panels, which keeps enough sums in flight.
template <class Isa, int Rows>
void multiply_dot_rows(const Tile& tile, int64_t row, Prefetch& prefetch) {
  constexpr int kMaxPanels = Isa::kAccumulators * Isa::kLanes / (Rows * kPanelWidth);
  int64_t panel = 0;
  if constexpr (kMaxPanels >= 4) {
    if (tile.panel_count == 4) return multiply_dot_block<Isa, Rows, 4>(tile, row, 0, prefetch);
  }
  if constexpr (kMaxPanels >= 2) {
    for (; panel + 2 <= tile.panel_count; panel += 2) multiply_dot_block<Isa, Rows, 2>(tile, row, panel, prefetch);
  }
  for (; panel < tile.panel_count; ++panel) multiply_dot_block<Isa, Rows, 1>(tile, row, panel, prefetch);
}

template <class Isa>
void multiply_dot_tile(const Tile& tile) {
  static constexpr void (*kFunctionsByRowCount[kDotRows])(const Tile&, int64_t, Prefetch&) = {
      multiply_dot_rows<Isa, 1>, multiply_dot_rows<Isa, 2>, multiply_dot_rows<Isa, 3>,
      multiply_dot_rows<Isa, 4>, multiply_dot_rows<Isa, 5>, multiply_dot_rows<Isa, 6>};
  const int64_t block_count =
      ceil_div(tile.row_count * tile.panel_count * kPanelWidth, Isa::kAccumulators * Isa::kLanes);
  Prefetch prefetch = schedule_prefetch(tile, block_count * (tile.depth / kDepthBlock));
  for (int64_t row = 0; row < tile.row_count;) {
    // Seven or eight rows run as two even blocks, not as six and a slow remainder.
    const int64_t remaining = tile.row_count - row, rows = remaining <= kDotRows ? remaining
                                                           : remaining <= 8      ? 4
                                                                                 : kDotRows;
    prefetch_epilogue(tile, row, rows);
    kFunctionsByRowCount[rows - 1](tile, row, prefetch);
    row += rows;
  }
}

}  // namespace
}  // namespace qlx::cpu
