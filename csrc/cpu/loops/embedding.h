// One row of a packed weight as floats, with the input transform folded into it.
#pragma once

#include "cpu/loops/prologue.h"

namespace qlx::cpu {
namespace {

template <ValueType Type, ZeroPointType ZeroPoints>
void dequantize_row(const WeightRow& row, int64_t depth, int64_t group_size, float* __restrict to) {
  constexpr WeightFormat kFormat{.value_type = Type, .zero_point_type = ZeroPoints};
  for (int64_t first = 0, group = 0; first < depth; first += group_size, ++group) {
    const float scale = row.scales[group], zero_point = row.zero_points[group];
    const uint8_t* __restrict codes = row.values + get_value_bytes(kFormat, first);
    const int64_t byte_count = get_value_bytes(kFormat, minimum(group_size, depth - first));
    for (int64_t i = 0; i < byte_count; ++i) {
      if constexpr (Type == ValueType::Int4) {
        to[first + 2 * i] = dequantize_weight(kFormat, codes[i] & 15, scale, zero_point);
        to[first + 2 * i + 1] = dequantize_weight(kFormat, codes[i] >> 4, scale, zero_point);
      } else {
        to[first + i] = dequantize_weight(kFormat, codes[i], scale, zero_point);
      }
    }
  }
}

QLX_INLINE auto select_row_dequantizer(const WeightFormat& format) {
  using enum ValueType;
  using enum ZeroPointType;
  if (format.value_type == Fp8E4M3) return dequantize_row<Fp8E4M3, None>;
  if (format.value_type == Int8) return dequantize_row<Int8, Integer>;
  if (format.zero_point_type == None) return dequantize_row<Int4, None>;
  return format.zero_point_type == Integer ? dequantize_row<Int4, Integer> : dequantize_row<Int4, Offset>;
}

void decode_embedding_row(const EmbeddingProblem& p, const WeightRow& row, int64_t index, void* out, float* buffer) {
  const int64_t depth = p.weight.depth, group_size = p.weight.format.group_size;
  const float* __restrict factors = p.factors;
  float* __restrict w = buffer;
  select_row_dequantizer(p.weight.format)(row, depth, group_size == 0 ? depth : group_size, w);
  for (int64_t k = 0; p.rotate && k + kRotationBlock <= depth; k += kRotationBlock) {
    Floats block[kVectorsPerRotation];
#pragma GCC unroll 16
    for (int v = 0; v < kVectorsPerRotation; ++v) block[v] = as_vectors(w + k)[v];
    rotate_block<true>(block);
#pragma GCC unroll 16
    for (int v = 0; v < kVectorsPerRotation; ++v) as_vectors(w + k)[v] = block[v];
  }
  if (factors) {
    for (int64_t k = 0; k < depth; ++k) w[k] *= factors[k];
  }
  if (const float weight_sum = p.row_sums ? sum_mean_weights(factors, depth) : 0; weight_sum > 0) {
    const float correction = (p.row_sums[index] - sum_weighted_row(w, nullptr, depth)) / weight_sum;
    if (factors) {
      for (int64_t k = 0; k < depth; ++k) w[k] += correction * (factors[k] * factors[k]);
    } else {
      for (int64_t k = 0; k < depth; ++k) w[k] += correction;
    }
  }
  encode(w, depth, out, p.out.dtype, 1.f, {});
}

}  // namespace
}  // namespace qlx::cpu
