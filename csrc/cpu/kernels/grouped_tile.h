// The tile for int4 and int8 weights in groups. Per block of activations, an exact integer sum of unsigned weights
// times signed activations is converted to float32, scaled and accumulated. Every path does the same float operations
// in the same order, so a row's result does not depend on the other rows.
//
// `Isa` provides:
//   Bytes, Integers, Floats   vectors of one size, with kLanes channels
//   kRows, kPanels            the block that fits the registers
//   Accumulator, accumulate(sum, weights, activations, is_first), widen<Factor>(sum)
//   kMaxWeight, kMaxSteps     the largest weight that accumulate() takes (15 or 255), and how often in sequence
#pragma once

#include <type_traits>

#include "cpu/loops/arrays.h"

namespace qlx::cpu {
namespace {

// Expanded is int4 with one value per byte.
enum class Storage { Int4, Expanded, Int8 };

// The part of K whose scales, and whose expanded values, stay in L1 while all rows use them.
constexpr int64_t kSliceDepth = 1024, kMaxSliceGroups = kSliceDepth / 32;

template <class Isa>
struct Slice {
  alignas(64) float scales[Isa::kPanels][kMaxSliceGroups * kPanelWidth];
  alignas(64) float zero_points[Isa::kPanels][kMaxSliceGroups * kPanelWidth];  // negated, or the offsets
  const int8_t* values[Isa::kPanels];
  int64_t first, block_count, group_shift;  // block b is in group b >> group_shift
  int64_t stream_bytes_per_block;           // including the block's share of the scales and zero points
  const int8_t* stream;
  bool has_offsets;
};

template <class Vector>
QLX_INLINE Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

// An instruction set's vectors need not be those of the loops.
template <class Floats>
QLX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Floats) == 64) return _mm512_fmadd_ps(a, b, c);
#endif
#if defined(__FMA__)
  if constexpr (sizeof(Floats) == 32) return _mm256_fmadd_ps(a, b, c);
#endif
  return a * b + c;
}

template <class Isa, int Shift>
QLX_INLINE typename Isa::Bytes extract_nibbles(typename Isa::Bytes bytes) {
  return typename Isa::Bytes(typename Isa::Integers(bytes) >> Shift & 0x0f0f0f0f);
}

// Adds to `sums` the products of Steps * 4 depths. With Shift 0 or 4, int8 weights contribute only that nibble.
template <class Isa, Storage S, int Rows, int Steps, int Shift, int Vectors>
QLX_INLINE void add_integer_products(const uint8_t* const (&rows)[Rows], const int8_t* const (&panels)[Isa::kPanels],
                                     int64_t depth_offset, typename Isa::Integers (&sums)[Rows][Vectors]) {
  using Bytes = typename Isa::Bytes;
  constexpr int kPerPanel = kPanelWidth / Isa::kLanes, kStepsPerLoad = S == Storage::Int4 ? 2 : 1;
  typename Isa::Accumulator partial[Rows][Vectors] = {};
#pragma GCC unroll 16
  for (int step = 0; step < Steps; ++step) {
    Bytes w[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      w[v] = load_vector<Bytes>(panels[v / kPerPanel] + depth_offset * (kPanelWidth / kStepsPerLoad) +
                                step / kStepsPerLoad * kPanelGroupBytes + v % kPerPanel * sizeof(Bytes));
      if constexpr (S == Storage::Int4) w[v] = step % 2 ? extract_nibbles<Isa, 4>(w[v]) : extract_nibbles<Isa, 0>(w[v]);
      if constexpr (Shift >= 0) w[v] = extract_nibbles<Isa, Shift>(w[v]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const auto a =
          Bytes(typename Isa::Integers{} + load_vector<int32_t>(rows[r] + depth_offset + step * kDepthGroup));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) partial[r][v] = Isa::accumulate(partial[r][v], w[v], a, step == 0);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] += Isa::template widen<Shift == 4 ? 16 : 1>(partial[r][v]);
  }
}

template <class Isa, Storage S, int BlockSize, int Rows>
__attribute__((noinline)) void multiply_slice(const Tile& tile, const Slice<Isa>& slice, int64_t row, float* out,
                                              Prefetch& shared_prefetch) {
  using Floats = typename Isa::Floats;
  constexpr int kPerPanel = kPanelWidth / Isa::kLanes, kVectors = Isa::kPanels * kPerPanel;
  constexpr int kSteps = BlockSize / kDepthGroup < Isa::kMaxSteps ? BlockSize / kDepthGroup : Isa::kMaxSteps;
  constexpr int kBlockBytes = BlockSize * kPanelWidth / (S == Storage::Int4 ? 2 : 1);
  const int64_t row_stride = tile.row_stride, block_count = slice.block_count, group_shift = slice.group_shift;
  const uint8_t* rows[Rows];
  const int8_t* panels[Isa::kPanels];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) rows[r] = get_row(tile, row + r) + slice.first;
#pragma GCC unroll 2
  for (int p = 0; p < Isa::kPanels; ++p) panels[p] = slice.values[p];
  const uint8_t* parameters =
      get_row(tile, row) + get_padded_depth(tile.depth) + slice.first / BlockSize * sizeof(BlockParameters);

  Prefetch prefetch = shared_prefetch;
  for (int64_t block = 0; block < block_count; ++block, parameters += sizeof(BlockParameters)) {
    if constexpr (S != Storage::Int4) advance_prefetch(prefetch);
    if constexpr (S != Storage::Expanded && Rows <= kMaxStreamingRows && Isa::kPanels == 1)
      prefetch_two_streams<kBlockBytes + kCacheLine>(slice.stream + block * slice.stream_bytes_per_block);
    typename Isa::Integers sums[Rows][kVectors] = {};
#pragma GCC unroll 2
    for (int k = 0; k < BlockSize; k += kSteps * kDepthGroup) {
      if constexpr (S == Storage::Int8 && Isa::kMaxWeight == 15) {
        add_integer_products<Isa, S, Rows, kSteps, 0>(rows, panels, k + block * BlockSize, sums);
        add_integer_products<Isa, S, Rows, kSteps, 4>(rows, panels, k + block * BlockSize, sums);
      } else {
        add_integer_products<Isa, S, Rows, kSteps, -1>(rows, panels, k + block * BlockSize, sums);
      }
    }
    const auto add_scaled_sums = [&](auto compute) QLX_LAMBDA {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const auto a = load_vector<BlockParameters>(parameters + r * row_stride);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const int64_t index = (block >> group_shift) * kPanelWidth + v % kPerPanel * Isa::kLanes;
          float* to = out + (row + r) * kTileColumns + v * Isa::kLanes;
          const Floats result =
              compute(__builtin_convertvector(sums[r][v], Floats), a.scale - Floats{}, a.sum - Floats{},
                      load_vector<Floats>(slice.scales[v / kPerPanel] + index),
                      load_vector<Floats>(slice.zero_points[v / kPerPanel] + index), load_vector<Floats>(to));
          __builtin_memcpy(to, &result, sizeof(result));
        }
      }
    };
    if (S != Storage::Int8 && __builtin_expect(slice.has_offsets, 0)) {
      add_scaled_sums(
          [](Floats sum, Floats a_scale, Floats a_sum, Floats scale, Floats offset, Floats total)
              QLX_LAMBDA { return multiply_add(a_sum * a_scale, offset, multiply_add(sum * a_scale, scale, total)); });
    } else {
      // The inner result is an integer below 2^24, and so exact.
      add_scaled_sums(
          [](Floats sum, Floats a_scale, Floats a_sum, Floats scale, Floats zero_point, Floats total)
              QLX_LAMBDA { return multiply_add(multiply_add(a_sum, zero_point, sum) * a_scale, scale, total); });
    }
  }
  shared_prefetch = prefetch;
}

// A panel that the tile lacks repeats its last one.
template <class Isa, int BlockSize>
QLX_INLINE void load_slice(const Tile& tile, int64_t panel, int64_t first, Slice<Isa>& slice) {
  const auto& [format, offsets, block_size] = *tile.panel_format;
  const int64_t depth = minimum(kSliceDepth, tile.depth - first), group_bits = __builtin_ctz(format.group_size);
  const int64_t first_scale = (first >> group_bits) * kPanelWidth,
                scale_count = (((depth - 1) >> group_bits) + 1) * kPanelWidth;
  const float stored_zero = format.value_type == ValueType::Int8 ? kGroupedInt8Bias : 0;
  slice.first = first;
  slice.block_count = ceil_div(depth, BlockSize);
  slice.group_shift = group_bits - __builtin_ctz(BlockSize);
  slice.stream = tile.weights + panel * offsets.stride + first / BlockSize * slice.stream_bytes_per_block;
  slice.has_offsets = format.zero_point_type == ZeroPointType::Offset;
  for (int p = 0; p < Isa::kPanels; ++p) {
    const int8_t* start = tile.weights + minimum(panel + p, tile.panel_count - 1) * offsets.stride;
    slice.values[p] = start + offsets.values + get_value_bytes(format, first * kPanelWidth);
    decode(advance(start + offsets.scales, format.scale_dtype, first_scale), format.scale_dtype, 1, scale_count,
           slice.scales[p]);
    if (format.zero_point_type == ZeroPointType::None) {
      const float zero_point = format.value_type == ValueType::Int4 ? kInt4DefaultZeroPoint : stored_zero;
      for (int64_t i = 0; i < scale_count; ++i) slice.zero_points[p][i] = -zero_point;
    } else {
      decode(advance(start + offsets.zero_points, offsets.zero_point_dtype, first_scale), offsets.zero_point_dtype, 1,
             scale_count, slice.zero_points[p], -stored_zero, slice.has_offsets ? 1.f : -1.f);
    }
  }
}

template <class Isa>
QLX_INLINE void expand_nibbles(const int8_t* from, int64_t depth, int8_t* to) {
  using Bytes = typename Isa::Bytes;
  for (int64_t k = 0; k < depth; k += 2 * kDepthGroup, from += kPanelGroupBytes, to += 2 * kPanelGroupBytes) {
#pragma GCC unroll 4
    for (int64_t offset = 0; offset < kPanelGroupBytes; offset += sizeof(Bytes)) {
      const auto bytes = load_vector<Bytes>(from + offset);
      const Bytes low = extract_nibbles<Isa, 0>(bytes), high = extract_nibbles<Isa, 4>(bytes);
      __builtin_memcpy(to + offset, &low, sizeof(low));
      __builtin_memcpy(to + kPanelGroupBytes + offset, &high, sizeof(high));
    }
  }
}

// Runs the last 1 to Rows rows of the tile.
template <class Isa, Storage S, int BlockSize, int Rows>
QLX_INLINE void multiply_last_rows(const Tile& tile, const Slice<Isa>& slice, int64_t row, float* out,
                                   Prefetch& shared_prefetch) {
  if constexpr (Rows > 1) {
    if (tile.row_count - row < Rows)
      return multiply_last_rows<Isa, S, BlockSize, Rows - 1>(tile, slice, row, out, shared_prefetch);
  }
  multiply_slice<Isa, S, BlockSize, Rows>(tile, slice, row, out, shared_prefetch);
}

template <class Isa, Storage S, int BlockSize>
void multiply_panels(const Tile& tile) {
  constexpr int kRows = S == Storage::Int4 ? kMaxStreamingRows : Isa::kRows;
  Slice<Isa> slice;
  alignas(64) int8_t expanded[Isa::kPanels][S == Storage::Expanded ? kSliceDepth * kPanelWidth : 1];
  auto* products = reinterpret_cast<float*>(tile.products);
  __builtin_memset(products, 0, tile.row_count * kTileColumns * sizeof(float));
  slice.stream_bytes_per_block =
      tile.panel_format->offsets.stride / maximum<int64_t>(ceil_div(tile.depth, BlockSize), 1);
  Prefetch prefetch = schedule_prefetch(tile, ceil_div(tile.panel_count, Isa::kPanels) *
                                                  ceil_div(tile.depth, BlockSize) * ceil_div(tile.row_count, kRows));
  for (int64_t panel = 0; panel < tile.panel_count; panel += Isa::kPanels) {
    for (int64_t first = 0; first < tile.depth; first += kSliceDepth) {
      load_slice<Isa, BlockSize>(tile, panel, first, slice);
      for (int p = 0; S == Storage::Expanded && p < Isa::kPanels; ++p) {
        expand_nibbles<Isa>(slice.values[p], slice.block_count * BlockSize, expanded[p]);
        slice.values[p] = expanded[p];
      }
      for (int64_t row = 0; row < tile.row_count; row += kRows) {
        multiply_last_rows<Isa, S, BlockSize, kRows>(tile, slice, row, products + panel * kPanelWidth, prefetch);
      }
    }
  }
}

template <class Isa>
struct SinglePanel : Isa {
  static constexpr int kPanels = 1, kRows = kMaxStreamingRows;
};

template <class Isa, int BlockSize>
void multiply_blocks(const Tile& tile) {
  const bool is_int8 = tile.panel_format->format.value_type == ValueType::Int8;
  if (tile.row_count > kMaxStreamingRows)
    return (is_int8 ? multiply_panels<Isa, Storage::Int8, BlockSize>
                    : multiply_panels<Isa, Storage::Expanded, BlockSize>)(tile);
  // Few rows read the weights in address order, and expanding int4 would cost more than it saves.
  using Streaming = std::conditional_t<Isa::kPanels == 1, Isa, SinglePanel<Isa>>;
  (is_int8 ? multiply_panels<Streaming, Storage::Int8, BlockSize>
           : multiply_panels<Streaming, Storage::Int4, BlockSize>)(tile);
}

template <class Isa>
void multiply_grouped_tile(const Tile& tile) {
  (tile.panel_format->block_size == 32 ? multiply_blocks<Isa, 32> : multiply_blocks<Isa, 64>)(tile);
}

// The vector types of an `Isa`, and the members that suit an instruction set with a four-byte dot product.
template <int ByteCount>
struct GroupedIsa {
  typedef uint8_t Bytes __attribute__((vector_size(ByteCount)));
  typedef int32_t Integers __attribute__((vector_size(ByteCount)));
  typedef float Floats __attribute__((vector_size(ByteCount)));
  using Accumulator = Integers;
  static constexpr int kLanes = ByteCount / 4, kPanels = 1, kMaxWeight = 255, kMaxSteps = 16;

  template <int Factor>
  QLX_INLINE Integers widen(Integers sum) {
    return sum * Factor;
  }
};

}  // namespace
}  // namespace qlx::cpu
