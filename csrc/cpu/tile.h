// The part that is written per instruction set: the product of some rows and some panels.
#pragma once

#include "core/weight_format.h"

namespace qlx::cpu {

constexpr int64_t kTileColumns = 64, kMaxTileRows = 96, kCacheLine = 64;
constexpr int64_t kPanelGroupBytes = kPanelWidth * kDepthGroup, kPanelBlockBytes = kPanelWidth * kDepthBlock;

// Rows are distributed among threads, and allocated, in whole AMX tiles.
constexpr int64_t kRowGranule = 16;

// Memory that the tile's epilogue will access.
struct PrefetchRegion {
  const char* data = nullptr;
  int64_t row_stride = 0, row_bytes = 0;
};

// For grouped weights, a row of int8 activations is padded with zeros and followed by one of these per block.
struct BlockParameters {
  float scale;
  float sum;  // of the block's int8 values
};

// What a tile needs to read a panel that holds its own scales.
struct PanelFormat {
  WeightFormat format;
  PackedOffsets offsets;
  int64_t block_size;  // of the activations
};

struct Tile {
  // With per-channel int8 weights, a row's padding to whole depth blocks is arbitrary: it is multiplied by zeros.
  const uint8_t* activations;
  int64_t row_stride, row_count, depth;
  const int8_t* weights;
  int64_t panel_count;  // at most kTileColumns / kPanelWidth
  const PanelFormat* panel_format;
  const float* channel_scales;  // for per-channel fp8
  // [kMaxTileRows][kTileColumns]; elements outside the tile may be overwritten. Per-channel int8 writes integer sums.
  // The other formats apply their scales, and write float32.
  int32_t* products;
  // To prefetch while this tile computes: the weights of a later one, and its own output and addend.
  const int8_t* next_weights;
  int64_t next_line_count;
  PrefetchRegion epilogue[2];
};

QLX_INLINE int64_t count_depth_blocks(const Tile& tile) { return ceil_div(tile.depth, kDepthBlock); }
QLX_INLINE const uint8_t* get_row(const Tile& tile, int64_t row) { return tile.activations + row * tile.row_stride; }

// For per-channel int8.
QLX_INLINE const int8_t* get_panel(const Tile& tile, int64_t panel) {
  return tile.weights + panel * get_panel_bytes(tile.depth);
}

QLX_INLINE void prefetch_epilogue(const Tile& tile, int64_t first_row, int64_t row_count) {
  for (const PrefetchRegion& region : tile.epilogue) {
    for (int64_t row = first_row; region.data && row < first_row + row_count; ++row) {
      for (int64_t offset = 0; offset < region.row_bytes; offset += kCacheLine)
        __builtin_prefetch(region.data + row * region.row_stride + offset, 0, 2);
    }
  }
}

// Up to this many rows consume the weights as fast as they arrive from memory. Such a tile gets no `next_weights`.
// It prefetches ahead of its own reads, or leaves that to the hardware.
constexpr int64_t kMaxStreamingRows = 3;

// While a tile reads one window of weights, it prefetches both halves of the next at half its own rate. One core
// draws about 10% more bandwidth from two sequential streams than from one (Zen 3).
template <int ByteCount>
QLX_INLINE void prefetch_two_streams(const int8_t* position) {
  constexpr uintptr_t kWindowBytes = 16384;
  const uintptr_t window_offset = reinterpret_cast<uintptr_t>(position) % kWindowBytes;
  const int8_t* first = position - window_offset + kWindowBytes + window_offset / 2;
#pragma GCC unroll 16
  for (int offset = 0; offset < ByteCount / 2; offset += kCacheLine) {
    __builtin_prefetch(first + offset, 0, 1);
    __builtin_prefetch(first + kWindowBytes / 2 + offset, 0, 1);
  }
}

// Distributes the prefetches over a kernel's steps, since a burst would stall on the fill buffers.
struct Prefetch {
  const int8_t* next;
  int64_t remaining_lines, lines_per_step;
};

QLX_INLINE Prefetch schedule_prefetch(const Tile& tile, int64_t step_count) {
  return {tile.next_weights, tile.next_line_count, ceil_div(tile.next_line_count, maximum<int64_t>(step_count, 1))};
}

QLX_INLINE void advance_prefetch(Prefetch& p) {
  const int64_t line_count = minimum(p.remaining_lines, p.lines_per_step);
  p.remaining_lines -= line_count;
  for (int64_t i = 0; i < line_count; ++i, p.next += kCacheLine) __builtin_prefetch(p.next, 0, 2);
}

// A micro-kernel allocates nothing and starts no threads. Integer sums may wrap: the true result fits.
struct MicroKernel {
  void (*multiply)(const Tile&);
  int64_t tile_rows;
  DType activation_dtype;
  int64_t macs_per_cycle;  // an estimate, only to weigh arithmetic against memory traffic
  // Called before and after a thread's sequence of tiles.
  void (*begin_tiles)() = nullptr;
  void (*end_tiles)() = nullptr;
  // Precomputes, once per row, what tiles of at least `min_annotated_rows` need, and stores it after the row.
  void (*annotate_row)(uint8_t* row, int64_t depth) = nullptr;
  int64_t min_annotated_rows = 0, row_expansion = 1;
  // Unless this is 0, rows are faster if their values' root mean square is no larger. The sums are exact either way.
  float preferred_rms = 0;
};

}  // namespace qlx::cpu
