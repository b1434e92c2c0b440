// Attention for a few queries, as in decoding. Vectors run along the head, and each block of keys and values is read
// from memory once for all the query heads that share it.
#pragma once

#include "cpu/loops/vectors.h"

namespace qlx::cpu {
namespace {

// Converts positions of one head to float32 rows that are padded with zeros to whole vectors.
void load_padded_rows(const HeadTensor& t, int64_t batch, int64_t head, Range positions, int64_t depth, float* to) {
  const void* first = get_address(t, batch, head, positions.begin);
  const int64_t count = positions.end - positions.begin, stride = round_up(depth, kLanes);
  if (t.position_stride == depth && stride == depth) return decode<float>(first, t.dtype, 1, count * depth, to);
  for (int64_t i = 0; i < count; ++i, to += stride) {
    decode<float>(advance(first, t.dtype, i * t.position_stride), t.dtype, 1, depth, to);
    for (int64_t d = depth; d < stride; ++d) to[d] = 0;
  }
}

// Spreads the fetch of a block of positions over the arithmetic on the previous one.
struct BlockPrefetcher {
  const char *next, *end;
  QLX_LAMBDA void fetch_lines(int count) {
    for (int i = 0; i < count && next < end; ++i, next += kCacheLine) __builtin_prefetch(next, 0, 3);
  }
};

QLX_INLINE BlockPrefetcher make_prefetcher(const HeadTensor& t, const KeyPartition& part, int64_t first, int64_t end) {
  const auto get_position = [&](int64_t position) {
    return static_cast<const char*>(get_address(t, part.batch, part.key_head, minimum(position, end)));
  };
  return {get_position(first), get_position(first + kKeyBlock)};
}

// Lane i of the result is the sum of the lanes of sums[i]. Overwrites `sums`.
template <int Distance = kLanes / 2>
QLX_INLINE Floats sum_each_vector(Floats* sums) {
  if constexpr (Distance == 0) {
    return sums[0];
  } else {
    [&]<int... Lane>(std::integer_sequence<int, Lane...>) QLX_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < Distance; ++i) {
        const Floats a = sums[i], b = sums[i + Distance];
        sums[i] = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane : Lane)...) +
                  __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane - Distance : Lane + Distance)...);
      }
    }(std::make_integer_sequence<int, kLanes>{});
    return sum_each_vector<Distance / 2>(sums);
  }
}

// `keys` has whole vectors of rows; the scores of those past `key_count` are arbitrary.
void compute_scores(const float* query, const float* keys, int64_t key_count, int64_t stride, float* scores,
                    BlockPrefetcher& prefetcher) {
  for (int64_t j = 0; j < key_count; j += kLanes, keys += kLanes * stride) {
    Floats sums[kLanes] = {};
    for (int64_t d = 0; d < stride; d += kLanes) {
      prefetcher.fetch_lines(1);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        sums[i] = mul_add(*as_vectors(query + d), *as_vectors(keys + i * stride + d), sums[i]);
    }
    *as_vectors(scores + j) = sum_each_vector(sums);
  }
}

void mask_query_scores(const AttentionProblem& p, const KeyPartition& part, int64_t row, int64_t first_key,
                       int64_t key_count, float* __restrict scores) {
  const int64_t head = part.key_head * get_group_size(p) + row / p.query_count, query = row % p.query_count;
  if (const float cap = p.soft_cap; cap != 0) {
    for (int64_t j = 0; j < key_count; ++j) scores[j] = apply_soft_cap(scores[j], cap);
  }
  for (const AttentionMask* mask : {&p.bias, &p.mask}) {
    if (!mask->data) continue;
    float buffer[kKeyBlock];
    const DType dtype = mask->dtype;
    const void* first = advance(get_address(*mask, part.batch, head, query), dtype, first_key * mask->key_stride);
    const float* values = view_as_floats(first, dtype, mask->key_stride, key_count, buffer);
    for (int64_t j = 0; j < key_count; ++j) scores[j] += to_mask_bias(values[j], dtype);
  }
  const int64_t visible_count = p.is_causal ? clamp<int64_t>(query + 1 - first_key, 0, key_count) : key_count;
  for (int64_t j = visible_count; j < round_up(key_count, kLanes); ++j) scores[j] = -kInfinity;
}

// Turns scores into weights, and updates the maximum and the total. Returns the factor for the earlier weights.
float update_softmax(float* __restrict scores, int64_t padded_count, float* partial) {
  Floats maxima = partial[0] - Floats{};
  for (int64_t j = 0; j < padded_count; j += kLanes) maxima = max_lanes(maxima, *as_vectors(scores + j));
  const float new_maximum = reduce(maxima, [](Floats a, Floats b) QLX_LAMBDA { return max_lanes(a, b); });
  const float shift = get_finite_maximum(new_maximum), rescale = compute_softmax_weight(partial[0] - shift);
  for (int64_t j = 0; j < padded_count; ++j) scores[j] = compute_softmax_weight(scores[j] - shift);
  partial[0] = new_maximum;
  partial[1] = partial[1] * rescale + sum_terms(scores, padded_count, [](auto weight) { return weight; });
  return rescale;
}

template <int Vectors>
QLX_INLINE void accumulate_values(const float* weights, const float* values, int64_t key_count, int64_t stride,
                                  float* out, BlockPrefetcher& prefetcher) {
  Floats sums[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) sums[v] = as_vectors(out)[v];
  for (int64_t j = 0; j < key_count; ++j, values += stride) {
    prefetcher.fetch_lines(1);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[v] = mul_add(weights[j] - Floats{}, as_vectors(values)[v], sums[v]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) as_vectors(out)[v] = sums[v];
}

void attend_key_partition(const AttentionProblem& p, const KeyPartition& part, float* buffer) {
  const int64_t row_count = get_group_size(p) * p.query_count, partial_stride = get_partial_stride(p);
  const int64_t key_stride = round_up(p.depth, kLanes), value_stride = round_up(p.value_depth, kLanes);
  float *queries = buffer, *scores = queries + row_count * key_stride, *block = scores + row_count * kKeyBlock;
  for (int64_t i = 0; i < get_group_size(p); ++i) {
    load_padded_rows(p.query, part.batch, part.key_head * get_group_size(p) + i, {0, p.query_count}, p.depth,
                     queries + i * p.query_count * key_stride);
  }
  for (int64_t i = 0, count = row_count * key_stride; i < count; ++i) queries[i] *= p.scale;
  __builtin_memset(part.partials, 0, row_count * partial_stride * sizeof(float));
  for (int64_t row = 0; row < row_count; ++row) part.partials[row * partial_stride] = -kInfinity;

  for (int64_t first = part.keys.begin; first < part.keys.end; first += kKeyBlock) {
    const int64_t key_count = minimum(kKeyBlock, part.keys.end - first), padded_count = round_up(key_count, kLanes);
    load_padded_rows(p.key, part.batch, part.key_head, {first, first + key_count}, p.depth, block);
    __builtin_memset(block + key_count * key_stride, 0, (padded_count - key_count) * key_stride * sizeof(float));
    BlockPrefetcher prefetcher = make_prefetcher(p.value, part, first, p.key_count);
    for (int64_t row = 0; row < row_count; ++row) {
      float *row_scores = scores + row * kKeyBlock, *partial = part.partials + row * partial_stride;
      compute_scores(queries + row * key_stride, block, key_count, key_stride, row_scores, prefetcher);
      mask_query_scores(p, part, row, first, key_count, row_scores);
      const float rescale = update_softmax(row_scores, padded_count, partial);
      for (int64_t d = 0; d < value_stride; d += kLanes) *as_vectors(partial + 2 + d) *= rescale;
    }
    load_padded_rows(p.value, part.batch, part.key_head, {first, first + key_count}, p.value_depth, block);
    prefetcher = make_prefetcher(p.key, part, first + kKeyBlock, p.key_count);
    for (int64_t row = 0; row < row_count; ++row) {
      const float* weights = scores + row * kKeyBlock;
      float* out = part.partials + row * partial_stride + 2;
      int64_t d = 0;
      for (; d + 8 * kLanes <= value_stride; d += 8 * kLanes)
        accumulate_values<8>(weights, block + d, key_count, value_stride, out + d, prefetcher);
      for (; d + 4 * kLanes <= value_stride; d += 4 * kLanes)
        accumulate_values<4>(weights, block + d, key_count, value_stride, out + d, prefetcher);
      for (; d < value_stride; d += kLanes)
        accumulate_values<1>(weights, block + d, key_count, value_stride, out + d, prefetcher);
    }
  }
}

void merge_key_partitions(const AttentionProblem& p, int64_t batch, int64_t key_head, const float* partials,
                          int64_t partition_count) {
  const int64_t row_count = get_group_size(p) * p.query_count, stride = row_count * get_partial_stride(p),
                value_depth = p.value_depth;
  for (int64_t row = 0; row < row_count; ++row, partials += get_partial_stride(p)) {
    const int64_t head = key_head * get_group_size(p) + row / p.query_count;
    float* __restrict out = static_cast<float*>(get_address(p.out, batch, head, row % p.query_count));
    float largest = -kInfinity, total = 0;
    for (int64_t i = 0; i < partition_count; ++i) largest = maximum(largest, partials[i * stride]);
    for (int64_t d = 0; d < value_depth; ++d) out[d] = 0;
    for (int64_t i = 0; i < partition_count; ++i) {
      const float* partial = partials + i * stride;
      const float weight = compute_softmax_weight(partial[0] - get_finite_maximum(largest));
      total += weight * partial[1];
      for (int64_t d = 0; d < value_depth; ++d) out[d] = mul_add(weight, partial[2 + d], out[d]);
    }
    const float normalizer = get_softmax_normalizer(p, head, largest, total);
    for (int64_t d = 0; d < value_depth; ++d) out[d] *= normalizer;
  }
}

}  // namespace
}  // namespace qlx::cpu
