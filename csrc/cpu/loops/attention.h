// Attention for a block of queries, one block of keys at a time. Vectors run across queries, so the softmax needs no
// sum across a vector.
#pragma once

#include <span>

#include "cpu/loops/transpose.h"
#include "cpu/loops/vectors.h"

namespace qlx::cpu {
namespace {

constexpr int kMaxWidth = (kVectorBytes == 64 ? 4 : 2) * kLanes;

// c[r] = c[r] * rescale + sum over t of a[r][t] * b[t], where b[t], c[r] and rescale are Width wide.
template <int Width, int Rows>
QLX_INLINE void multiply_rows(const float* a, int64_t row_stride, int64_t step, int64_t depth, const float* b,
                              const float* rescale, float* c) {
  constexpr int kVectors = Width / kLanes;
  Floats sums[Rows * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i)
    sums[i] = rescale ? as_vectors(c)[i] * as_vectors(rescale)[i % kVectors] : Floats{};
#pragma GCC unroll 2
  for (int64_t t = 0; t < depth; ++t, a += step, b += Width) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i)
      sums[i] = mul_add(as_vectors(b)[i % kVectors], a[i / kVectors * row_stride] - Floats{}, sums[i]);
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) as_vectors(c)[i] = sums[i];
}

template <int Width>
void multiply_block(const float* a, int64_t row_count, int64_t row_stride, int64_t step, int64_t depth, const float* b,
                    const float* rescale, float* c) {
  int64_t r = 0;
  const auto multiply_while = [&]<int Rows>(auto has_enough_rows) QLX_LAMBDA {
    for (; has_enough_rows(row_count - r); r += Rows)
      multiply_rows<Width, Rows>(a + r * row_stride, row_stride, step, depth, b, rescale, c + r * Width);
  };
  // Six rows hide the latency of the multiplications, and a remainder of eight is better as twice four.
  multiply_while.template operator()<6>([](int64_t remaining) { return remaining >= 6 && remaining != 8; });
  multiply_while.template operator()<4>([](int64_t remaining) { return remaining >= 4; });
  multiply_while.template operator()<1>([](int64_t remaining) { return remaining >= 1; });
}

struct StridedRows {
  const float* data;
  int64_t stride;
};

// Consecutive positions of one head as float32: in place if they are, and otherwise in `buffer`.
StridedRows read_positions(const HeadTensor& t, int64_t batch, int64_t head, Range positions, int64_t depth,
                           float* buffer) {
  const void* first = get_address(t, batch, head, positions.begin);
  const int64_t count = positions.end - positions.begin;
  if (t.dtype == DType::F32) return {static_cast<const float*>(first), t.position_stride};
  const int64_t rows_per_call = t.position_stride == depth ? count : 1;
  for (int64_t i = 0; i < count; i += rows_per_call)
    decode<float>(advance(first, t.dtype, i * t.position_stride), t.dtype, 1, rows_per_call * depth,
                  buffer + i * depth);
  return {buffer, depth};
}

// One past the last key that any of these queries can see.
int64_t count_visible_keys(const AttentionProblem& p, const QueryBlock& block) {
  const int64_t end = p.is_causal ? minimum(p.key_count, block.first + block.count) : p.key_count;
  if (!p.mask.data || p.mask.dtype != DType::U8 || p.mask.key_stride == 0) return end;
  int64_t visible_count = 0;
  for (int64_t i = block.count - 1; i >= 0 && visible_count < end; --i) {
    const auto* row = static_cast<const uint8_t*>(get_address(p.mask, block.batch, block.head, block.first + i));
    uint8_t any = 0;
    for (int64_t j = visible_count; j < end; ++j) any |= row[j];
    if (any)
      for (visible_count = end; !row[visible_count - 1];) --visible_count;
  }
  return visible_count;
}

// `buffer` holds Width * kKeyBlock floats.
template <int Width>
void add_mask(AttentionMask mask, const QueryBlock& block, int64_t first_key, int64_t key_count,
              float* __restrict scores, float* buffer) {
  if (!mask.data) return;
  mask.data = advance(mask.data, mask.dtype, first_key * mask.key_stride);
  if (mask.key_stride == 0) {
    for (int64_t i = 0; i < block.count; ++i) {
      const float bias =
          to_mask_bias(read(get_address(mask, block.batch, block.head, block.first + i), mask.dtype, 0), mask.dtype);
      for (int64_t j = 0; j < key_count; ++j) scores[j * Width + i] += bias;
    }
  } else if (mask.dtype == DType::U8) {
    const auto* rows = static_cast<const uint8_t*>(get_address(mask, block.batch, block.head, block.first));
    uint8_t all = 1, is_visible[kKeyBlock * Width];
    for (int64_t i = 0; i < block.count; ++i) {
      for (int64_t j = 0; j < key_count; ++j) all &= rows[i * mask.position_stride + j];
    }
    if (!all) {
      __builtin_memset(is_visible, 0, sizeof(is_visible));
      transpose(rows, mask.position_stride, is_visible, Width, block.count, key_count, 1);
      for (int64_t i = 0; i < key_count * Width; ++i) scores[i] += is_visible[i] ? 0.f : -kInfinity;
    }
  } else {
    float bias[kKeyBlock * Width] = {};
    const StridedRows rows =
        read_positions(mask, block.batch, block.head, {block.first, block.first + block.count}, key_count, buffer);
    transpose(rows.data, rows.stride, bias, Width, block.count, key_count, sizeof(float));
    for (int64_t i = 0; i < key_count * Width; ++i) scores[i] += bias[i];
  }
}

// The running softmax of at most kMaxWidth queries. Each array's rows are as wide as the group's vectors.
struct QueryGroup {
  QueryBlock block;
  int64_t visible_key_count;
  float *queries, *sums;  // [depth] and [value_depth]
  alignas(64) float maxima[kMaxWidth], totals[kMaxWidth];
};

struct KeyBlock {
  int64_t first;
  StridedRows keys, values;
};

template <int Width>
void begin_group(const AttentionProblem& p, QueryGroup& group) {
  const QueryBlock& block = group.block;
  float* __restrict queries = group.queries;
  if (block.count < Width) __builtin_memset(queries, 0, p.depth * Width * sizeof(float));
  __builtin_memset(group.sums, 0, p.value_depth * Width * sizeof(float));
  transpose(get_address(p.query, block.batch, block.head, block.first), p.query.position_stride, queries, Width,
            block.count, p.depth, sizeof(float));
  for (int64_t i = 0, count = p.depth * Width; i < count; ++i) queries[i] *= p.scale;
  for (int i = 0; i < Width; ++i) group.maxima[i] = -kInfinity, group.totals[i] = 0;
}

template <int Width>
void attend_key_block(const AttentionProblem& p, const KeyBlock& block, QueryGroup& group, float* buffer) {
  constexpr int kVectors = Width / kLanes;
  alignas(64) float scores[kKeyBlock * Width], maxima[Width], totals[Width], rescale[Width], shifts[Width];
  const int64_t key_count = minimum(kKeyBlock, group.visible_key_count - block.first);
  multiply_block<Width>(block.keys.data, key_count, block.keys.stride, 1, p.depth, group.queries, nullptr, scores);
  if (const float cap = p.soft_cap; cap != 0) {
    for (int64_t i = 0; i < key_count * Width; ++i) scores[i] = apply_soft_cap(scores[i], cap);
  }
  add_mask<Width>(p.bias, group.block, block.first, key_count, scores, buffer);
  add_mask<Width>(p.mask, group.block, block.first, key_count, scores, buffer);
  for (int64_t j = maximum<int64_t>(group.block.first - block.first, 0); p.is_causal && j < key_count; ++j) {
    const auto masked_count = static_cast<int>(block.first + j - group.block.first);
    for (int i = 0; i < Width; ++i) scores[j * Width + i] = i < masked_count ? -kInfinity : scores[j * Width + i];
  }

  __builtin_memcpy(maxima, group.maxima, sizeof(maxima));
  for (int64_t j = 0; j < key_count; ++j) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      as_vectors(maxima)[v] = max_lanes(as_vectors(maxima)[v], as_vectors(scores + j * Width)[v]);
  }
#pragma GCC unroll 1
  for (int i = 0; i < Width; ++i) {
    shifts[i] = get_finite_maximum(maxima[i]);
    rescale[i] = compute_softmax_weight(group.maxima[i] - shifts[i]);
    totals[i] = group.totals[i] * rescale[i];
  }
  for (int64_t j = 0; j < key_count; ++j) {
#pragma GCC unroll 4
    for (int i = 0; i < Width; ++i)
      totals[i] += scores[j * Width + i] = compute_softmax_weight(scores[j * Width + i] - shifts[i]);
  }
  __builtin_memcpy(group.maxima, maxima, sizeof(maxima));
  __builtin_memcpy(group.totals, totals, sizeof(totals));
  multiply_block<Width>(block.values.data, p.value_depth, 1, block.values.stride, key_count, scores, rescale,
                        group.sums);
}

template <int Width>
void finish_group(const AttentionProblem& p, QueryGroup& group) {
  const QueryBlock& block = group.block;
  alignas(64) float normalizers[Width];
  for (int i = 0; i < Width; ++i)
    normalizers[i] = get_softmax_normalizer(p, block.head, group.maxima[i], group.totals[i]);
  for (int64_t d = 0; d < p.value_depth; ++d) {
#pragma GCC unroll 4
    for (int v = 0; v < Width / kLanes; ++v) as_vectors(group.sums + d * Width)[v] *= as_vectors(normalizers)[v];
  }
  transpose(group.sums, Width, get_address(p.out, block.batch, block.head, block.first), p.out.position_stride,
            p.value_depth, block.count, sizeof(float));
}

// Calls `visit` with the narrowest width that holds the group, as a std::integral_constant.
template <class Visitor>
QLX_INLINE void visit_width(const QueryGroup& group, Visitor visit) {
  if (group.block.count <= kLanes) return visit(std::integral_constant<int, kLanes>{});
  if (group.block.count <= 2 * kLanes) return visit(std::integral_constant<int, 2 * kLanes>{});
  visit(std::integral_constant<int, kMaxWidth>{});
}

// Each block of keys and values is fetched, and converted, once for all the groups.
void attend_query_block(const AttentionProblem& p, QueryBlock block, float* buffer) {
  QueryGroup storage[kQueryBlock / kMaxWidth];
  const std::span groups(storage, ceil_div(block.count, kMaxWidth));
  int64_t key_end = 0;
  for (int64_t offset = 0; QueryGroup& group : groups) {
    group.block = {block.batch, block.head, block.first + offset, minimum<int64_t>(block.count - offset, kMaxWidth)};
    key_end = maximum(key_end, group.visible_key_count = count_visible_keys(p, group.block));
    group.queries = buffer;
    group.sums = buffer + p.depth * kMaxWidth;
    buffer = group.sums + p.value_depth * kMaxWidth;
    offset += kMaxWidth;
    visit_width(group, [&](auto width) { begin_group<width>(p, group); });
  }
  float *values_buffer = buffer + kKeyBlock * p.depth, *mask_buffer = values_buffer + kKeyBlock * p.value_depth;
  const int64_t key_head = block.head / get_group_size(p);
  for (int64_t first = 0; first < key_end; first += kKeyBlock) {
    const Range positions{first, minimum(first + kKeyBlock, key_end)};
    const KeyBlock keys{first, read_positions(p.key, block.batch, key_head, positions, p.depth, buffer),
                        read_positions(p.value, block.batch, key_head, positions, p.value_depth, values_buffer)};
    for (QueryGroup& group : groups) {
      if (first < group.visible_key_count)
        visit_width(group, [&](auto width) { attend_key_block<width>(p, keys, group, mask_buffer); });
    }
  }
  for (QueryGroup& group : groups) visit_width(group, [&](auto width) { finish_group<width>(p, group); });
}

}  // namespace
}  // namespace qlx::cpu
