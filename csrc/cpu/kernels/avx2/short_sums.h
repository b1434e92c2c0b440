// For many rows of roughly normally distributed values, as real models have: vpmaddubsw, summed in int16.
//
// With a = activation - 128 and the weight + 128 as the unsigned operand, a pair of products cannot
// saturate while |a0 + a1| <= 128. The odd value of any other pair is an outlier, and is added last.
// Each lane sums the four pairs of a span with wrapping, which is exact if the true sum fits int16. By Cauchy-Schwarz
// it does when the two norms multiply to less than 2^15. The few other spans are corrected afterwards.
#pragma once

#include "cpu/kernels/avx2/vectors.h"

namespace qlx::cpu {
namespace {

constexpr int kSpanGroups = 4, kSpanDepth = kSpanGroups * kDepthGroup;
constexpr int kSpansPerVector = sizeof(Words) / sizeof(uint16_t);
// The weights of one panel's slice stay in L1 for all rows.
constexpr int64_t kSliceSpans = 4 * kSpansPerVector;
// Norms are those of ceil(|x| / 2), so each squared norm is at least a quarter of the true one. This is the largest
// high word of their product that proves a span exact.
constexpr uint16_t kMaxNormProductHigh = (1 << 30 >> 4 >> 16) - 1;

struct Span {
  int8_t values[kSpanDepth];
  int16_t initial_sums[2];  // -128 * the sum of each lane's values, which cancels the weights' offset
};

// What annotate_row() stores after a row. Its size also covers a read of kSliceSpans norms from any slice.
constexpr int64_t kRowExpansion = 4;
struct RowAnnotation {
  Span* spans;
  uint16_t* squared_norms;    // for each span, of its larger lane
  uint16_t* outlier_indices;  // preceded by their count
};

QLX_INLINE RowAnnotation get_annotation(const uint8_t* row, int64_t depth) {
  const int64_t span_count = get_padded_depth(depth) / kSpanDepth;
  auto* spans = reinterpret_cast<Span*>(const_cast<uint8_t*>(row) + get_padded_depth(depth));
  auto* squared_norms = reinterpret_cast<uint16_t*>(spans + span_count);
  return {spans, squared_norms, squared_norms + span_count + 1};
}

QLX_INLINE Words multiply_add_bytes(__m256i unsigned_bytes, __m256i signed_bytes) {
  return Words(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes));
}
QLX_INLINE Words sum_byte_pairs(__m256i bytes) { return multiply_add_bytes(_mm256_set1_epi8(1), bytes); }
QLX_INLINE Sums sum_word_pairs(Words words) { return multiply_add_words(words, Words{} + 1); }
QLX_INLINE Words max_words(Words a, Words b) { return Words(_mm256_max_epu16(__m256i(a), __m256i(b))); }

QLX_INLINE Words sum_pair_squares(__m256i bytes) {
  const __m256i halves = _mm256_avg_epu8(_mm256_abs_epi8(bytes), __m256i{});
  return multiply_add_bytes(halves, halves);
}

// Across the four groups in each half of the vector.
QLX_INLINE Words sum_groups(Words v) {
  v += Words(_mm256_shuffle_epi32(__m256i(v), 0x4e));
  return v + Words(_mm256_shuffle_epi32(__m256i(v), 0xb1));
}

// A row with more outliers has no list of them, and this in place of their count.
QLX_INLINE int64_t get_max_outlier_count(int64_t depth) { return depth / 12 + 4; }
constexpr uint16_t kTooManyOutliers = 0xffff;

// `masks` has one bit for each depth.
QLX_INLINE void list_outliers(const uint32_t* masks, int64_t depth, uint16_t* indices) {
  int64_t count = 0;
  for (int64_t i = 0; i < get_padded_depth(depth) / 32; ++i) count += __builtin_popcount(masks[i]);
  const bool is_listed = count <= get_max_outlier_count(depth);
  indices[-1] = is_listed ? static_cast<uint16_t>(count) : kTooManyOutliers;
  for (int64_t k = 0; is_listed && k < depth; k += 64, masks += 2) {
    for (uint64_t bits = masks[0] | uint64_t{masks[1]} << 32; bits != 0; bits &= bits - 1)
      *indices++ = static_cast<uint16_t>(k + __builtin_ctzll(bits));
  }
}

void annotate_row(uint8_t* row, int64_t depth) {
  __builtin_memset(row + depth, 128, get_padded_depth(depth) - depth);
  auto [spans, squared_norms, outlier_indices] = get_annotation(row, depth);
  uint32_t outlier_masks[kMaxDepth / 32];
  for (int64_t k = 0, end = get_padded_depth(depth); k < end; k += 2 * kSpanDepth) {
    const Words centered = Words(load(row + k)) ^ 0x8080;
    const auto outlier_mask = Words(_mm256_cmpgt_epi16(_mm256_abs_epi16(__m256i(sum_byte_pairs(__m256i(centered)))),
                                                       _mm256_set1_epi16(128))) &
                              0xff00;
    outlier_masks[k / 32] = _mm256_movemask_epi8(__m256i(outlier_mask));
    const auto inliers = __m256i(centered & ~outlier_mask);
    const Sums initial_sums = Sums(-(sum_groups(sum_byte_pairs(inliers)) << 7));
    const Words squares = sum_groups(sum_pair_squares(inliers)), norms = max_words(squares, Words(Sums(squares) >> 16));
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half, ++spans) {
      __builtin_memcpy(spans->values, reinterpret_cast<const char*>(&inliers) + half * kSpanDepth, kSpanDepth);
      const uint32_t pair = initial_sums[4 * half];
      __builtin_memcpy(spans->initial_sums, &pair, sizeof(pair));
      *squared_norms++ = norms[8 * half];
    }
  }
  list_outliers(outlier_masks, depth, outlier_indices);
}

// With more outliers, their products and the corrections cost more than short sums save.
bool are_outliers_rare(const Tile& tile) {
  int64_t count = 0;
  for (int64_t row = 0; row < tile.row_count; ++row) {
    const uint16_t outlier_count = get_annotation(get_row(tile, row), tile.depth).outlier_indices[-1];
    if (outlier_count == kTooManyOutliers) return false;
    count += outlier_count;
  }
  return count * 20 <= tile.row_count * tile.depth;
}

using SpanWeights = __m256i[kSpanGroups][2];

struct PanelSlice {
  SpanWeights weights[kSliceSpans];     // + 128
  uint16_t squared_norms[kSliceSpans];  // for each span, of its largest lane; 0 past the last span
  int64_t first_span, span_count;
};

// Also adds 128 * the weights to `channel_sums`.
void load_slice(const int8_t* panel, PanelSlice& slice, int32_t* channel_sums) {
  const int8_t* from = panel + slice.first_span * sizeof(SpanWeights);
  __builtin_memset(slice.squared_norms, 0, sizeof(slice.squared_norms));
  Sums totals[2] = {};
  for (int64_t span = 0, count = slice.span_count; span < count; ++span) {
    Words squares[2] = {}, sums[2] = {};
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kSpanGroups; ++i, from += sizeof(Words)) {
      const __m256i bytes = load(from);
      squares[i % 2] += sum_pair_squares(bytes);
      sums[i % 2] += sum_byte_pairs(bytes);
      slice.weights[span][i / 2][i % 2] = __m256i(Words(bytes) ^ 0x8080);
    }
    for (int v = 0; v < 2; ++v) totals[v] += multiply_add_words(sums[v], Words{} + 128);
    const auto complements = __m256i(~max_words(squares[0], squares[1]));
    slice.squared_norms[span] = static_cast<uint16_t>(~_mm_cvtsi128_si32(_mm_minpos_epu16(
        _mm_min_epu16(_mm256_castsi256_si128(complements), _mm256_extracti128_si256(complements, 1)))));
  }
  for (int v = 0; v < 2; ++v) add_to(channel_sums + 8 * v, totals[v]);
}

template <int Rows>
QLX_INLINE void multiply_slice(const PanelSlice& slice, const Span* spans, int64_t row_stride, int32_t* out) {
  Sums sums[Rows][2] = {};
  for (const SpanWeights *w = slice.weights, *end = w + slice.span_count; w < end; ++w, ++spans) {
    const auto get_span = [&](int row) QLX_LAMBDA {
      return reinterpret_cast<const Span*>(reinterpret_cast<const char*>(spans) + row * row_stride);
    };
    Words short_sums[Rows][2];
#pragma GCC unroll 4
    for (int group = 0; group < kSpanGroups; ++group) {
      const __m256i weights[] = {(*w)[group][0], (*w)[group][1]};
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        if (group == 0) short_sums[r][0] = short_sums[r][1] = broadcast(get_span(r)->initial_sums);
        const auto a = __m256i(broadcast(get_span(r)->values + group * kDepthGroup));
        pin_to_register(short_sums[r][0] += multiply_add_bytes(weights[0], a));
        pin_to_register(short_sums[r][1] += multiply_add_bytes(weights[1], a));
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * Rows; ++i) pin_to_register(sums[i / 2][i % 2] += sum_word_pairs(short_sums[i / 2][i % 2]));
  }
#pragma GCC unroll 8
  for (int i = 0; i < 2 * Rows; ++i) {
    int32_t* to = out + i / 2 * kTileColumns + i % 2 * 8;
    store(to, slice.first_span == 0 ? sums[i / 2][i % 2] : sums[i / 2][i % 2] + Sums(load(to)));
  }
}

// Replaces the wrapped sums of the spans that the norms do not prove exact.
QLX_INLINE void correct_large_spans(const PanelSlice& slice, const RowAnnotation& row, int32_t* out) {
  uint64_t bits = 0;
#pragma GCC unroll 2
  for (int first = 0; first < kSliceSpans; first += 2 * kSpansPerVector) {
    const auto find_large = [&](int span) QLX_LAMBDA {
      const __m256i high =
          _mm256_mulhi_epu16(load(slice.squared_norms + span), load(row.squared_norms + slice.first_span + span));
      return _mm256_cmpgt_epi16(high, _mm256_set1_epi16(kMaxNormProductHigh));
    };
    const __m256i mask = _mm256_packs_epi16(find_large(first), find_large(first + kSpansPerVector));
    bits |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_permute4x64_epi64(mask, 0xd8)))} << first;
  }
  for (; bits != 0; bits &= bits - 1) {
    const int index = __builtin_ctzll(bits);
    const Span& span = row.spans[slice.first_span + index];
    Words wrapped[2] = {broadcast(span.initial_sums), broadcast(span.initial_sums)}, values = {};
    Sums exact[2] = {};
#pragma GCC unroll 4
    for (int group = 0; group < kSpanGroups; ++group) {
      const auto a = __m256i(broadcast(span.values + group * kDepthGroup));
      values += sum_byte_pairs(a);
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        const Words pairs = multiply_add_bytes(slice.weights[index][group][v], a);
        wrapped[v] += pairs;
        exact[v] += sum_word_pairs(pairs);
      }
    }
    for (int v = 0; v < 2; ++v)
      add_to(out + 8 * v, exact[v] - multiply_add_words(values, Words{} + 128) - sum_word_pairs(wrapped[v]));
  }
}

// Adds 128 * sum(weights) to undo the activation offset, then the products of the outlier activations.
void apply_row_corrections(const Tile& tile, int64_t row, const int32_t* channel_sums) {
  const uint16_t* outlier_indices = get_annotation(get_row(tile, row), tile.depth).outlier_indices;
  const int64_t last_panel = tile.panel_count - 1;
  Sums sums[8];
#pragma GCC unroll 8
  for (int v = 0; v < 8; ++v) sums[v] = Sums(load(channel_sums + 8 * v));
  for (int64_t i = 0; i < outlier_indices[-1]; ++i) {
    const int64_t k = outlier_indices[i];
    // An odd depth is the high byte of one of its group's two words.
    const auto a = Words(_mm256_set1_epi32(static_cast<uint16_t>(get_row(tile, row)[k] - 128) << (k & 2) * 8));
#pragma GCC unroll 8
    for (int v = 0; v < 8; ++v) {
      const __m256i w = load(get_panel(tile, minimum<int64_t>(v / 2, last_panel)) + k / kDepthGroup * kPanelGroupBytes +
                             v % 2 * sizeof(w));
      sums[v] += multiply_add_words(Words(_mm256_srai_epi16(w, 8)), a);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < 8; ++v) add_to(tile.products + row * kTileColumns + 8 * v, sums[v]);
}

void multiply_by_short_sums(const Tile& tile) {
  constexpr int kBlockRows = 2;
  alignas(32) int32_t channel_sums[kTileColumns] = {};
  const int64_t span_count = ceil_div(tile.depth, kSpanDepth), row_count = tile.row_count, stride = tile.row_stride;
  Prefetch prefetch =
      schedule_prefetch(tile, ceil_div(span_count, kSliceSpans) * tile.panel_count * (row_count / kBlockRows));
  PanelSlice slice;
  for (slice.first_span = 0; slice.first_span < span_count; slice.first_span += kSliceSpans) {
    slice.span_count = minimum(kSliceSpans, span_count - slice.first_span);
    for (int64_t panel = 0; panel < tile.panel_count; ++panel) {
      load_slice(get_panel(tile, panel), slice, channel_sums + panel * kPanelWidth);
      int32_t* out = tile.products + panel * kPanelWidth;
      const auto get_spans = [&](int64_t row) {
        return get_annotation(get_row(tile, row), tile.depth).spans + slice.first_span;
      };
      int64_t row = 0;
      for (; row + kBlockRows <= row_count; row += kBlockRows) {
        advance_prefetch(prefetch);
        multiply_slice<kBlockRows>(slice, get_spans(row), stride, out + row * kTileColumns);
      }
      for (; row < row_count; ++row) multiply_slice<1>(slice, get_spans(row), stride, out + row * kTileColumns);
      for (row = 0; row < row_count; ++row)
        correct_large_spans(slice, get_annotation(get_row(tile, row), tile.depth), out + row * kTileColumns);
    }
  }
  for (int64_t row = 0; row < row_count; ++row) apply_row_corrections(tile, row, channel_sums);
}

}  // namespace
}  // namespace qlx::cpu
