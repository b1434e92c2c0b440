// The tile for fp8 weights: it decodes them to float32, and multiplies float32 activations by them.
#pragma once

#include "cpu/loops/vectors.h"

namespace qlx::cpu {
namespace {

// The smallest group size, so that a slice has one scale per channel.
constexpr int kFp8SliceDepth = 32, kVectorsPerPanel = kPanelWidth / kLanes;

// One depth of one panel.
struct PanelRow {
  Floats parts[kVectorsPerPanel];
};

// An e4m3 code shifted into a float16 is the same number over 256, subnormals included.
constexpr float kHalfToE4m3 = 256.f;

// `scales` are multiplied by kHalfToE4m3.
QLX_INLINE PanelRow decode_fp8_row(const int8_t* codes, const PanelRow& scales) {
  PanelRow row;
#ifdef __F16C__
  using Halves = uint16_t __attribute__((vector_size(32)));
  Halves bits = Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)))) << 7 & 0xbf80;
  bits |= (bits + 0x80) & 0x4000;  // keeps NaN a NaN
#ifdef __AVX512F__
  row = {{_mm512_maskz_cvtph_ps(0xffff, __m256i(bits))}};
#else
  row = {{_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits))),
          _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1))}};
#endif
#else
  float values[kPanelWidth];
  for (int n = 0; n < kPanelWidth; ++n) values[n] = widen<E4M3>(static_cast<uint8_t>(codes[n])) / kHalfToE4m3;
  __builtin_memcpy(&row, values, sizeof(row));
#endif
#pragma GCC unroll 4
  for (int v = 0; v < kVectorsPerPanel; ++v) row.parts[v] *= scales.parts[v];
  return row;
}

QLX_INLINE PanelRow load_fp8_scales(const Tile& tile, int64_t panel, int64_t first) {
  const auto& [format, offsets, block_size] = *tile.panel_format;
  const float* values = tile.channel_scales + panel * kPanelWidth;
  float buffer[kPanelWidth];
  if (format.group_size != 0) {
    const int64_t index = (first >> __builtin_ctz(format.group_size)) * kPanelWidth;
    values = view_as_floats(advance(tile.weights + panel * offsets.stride + offsets.scales, format.scale_dtype, index),
                            format.scale_dtype, 1, kPanelWidth, buffer);
  }
  PanelRow scales;
#pragma GCC unroll 4
  for (int v = 0; v < kVectorsPerPanel; ++v) scales.parts[v] = as_vectors(values)[v] * kHalfToE4m3;
  return scales;
}

// Each slice is summed from zero, so that consecutive calls are independent and overlap.
template <int Rows, class GetWeights>
QLX_INLINE void add_fp8_products(const Tile& tile, int64_t row, int64_t first, GetWeights get_weights, float* out) {
  Floats sums[Rows][kVectorsPerPanel] = {};
#pragma GCC unroll 4
  for (int k = 0; k < kFp8SliceDepth; ++k) {
    const PanelRow weights = get_weights(k);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Floats a = reinterpret_cast<const float*>(get_row(tile, row + r))[first + k] - Floats{};
#pragma GCC unroll 4
      for (int v = 0; v < kVectorsPerPanel; ++v) sums[r][v] = mul_add(a, weights.parts[v], sums[r][v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerPanel; ++v) as_vectors(out + (row + r) * kTileColumns)[v] += sums[r][v];
  }
}

QLX_INLINE void multiply_fp8_slice(const Tile& tile, int64_t panel, int64_t first, float* out) {
  constexpr int kRows = kVectorsPerPanel == 1 ? 8 : 12 / kVectorsPerPanel;
  const PackedOffsets& offsets = tile.panel_format->offsets;
  const int8_t* codes = tile.weights + panel * offsets.stride + offsets.values + first * kPanelWidth;
  const PanelRow scales = load_fp8_scales(tile, panel, first);
  const auto decode_row = [&](int k) QLX_LAMBDA { return decode_fp8_row(codes + k * kPanelWidth, scales); };
  if (tile.row_count <= kMaxStreamingRows) prefetch_two_streams<kFp8SliceDepth * kPanelWidth>(codes);
  if (tile.row_count == 1) return add_fp8_products<1>(tile, 0, first, decode_row, out);

  alignas(64) PanelRow decoded[kFp8SliceDepth];
  for (int k = 0; k < kFp8SliceDepth; ++k) decoded[k] = decode_row(k);
  const auto load_decoded = [&](int k) QLX_LAMBDA { return decoded[k]; };
  int64_t row = 0;
  for (; row + kRows <= tile.row_count; row += kRows) add_fp8_products<kRows>(tile, row, first, load_decoded, out);
  for (; row < tile.row_count; ++row) add_fp8_products<1>(tile, row, first, load_decoded, out);
}

void multiply_fp8_tile(const Tile& tile) {
  auto* products = reinterpret_cast<float*>(tile.products);
  __builtin_memset(products, 0, tile.row_count * kTileColumns * sizeof(float));
  Prefetch prefetch = schedule_prefetch(tile, tile.panel_count * ceil_div(tile.depth, kFp8SliceDepth));
  for (int64_t panel = 0; panel < tile.panel_count; ++panel) {
    for (int64_t first = 0; first < tile.depth; first += kFp8SliceDepth) {
      advance_prefetch(prefetch);
      multiply_fp8_slice(tile, panel, first, products + panel * kPanelWidth);
    }
  }
}

}  // namespace
}  // namespace qlx::cpu
