// The kernels that decode packed weights: the embedding, and the matmul for what oneDNN cannot run.
#pragma once

#include "sycl/device/rotation.h"

namespace qlx::xpu {

QLX_INLINE PackedWeight select_expert(PackedWeight weight, int64_t expert) {
  const auto skip = [&](const void* data) QLX_LAMBDA {
    return data ? static_cast<const int8_t*>(data) + expert * weight.expert_stride : nullptr;
  };
  weight.values = skip(weight.values);
  weight.scales.data = skip(weight.scales.data);
  weight.zero_points.data = skip(weight.zero_points.data);
  return weight;
}

// A group's scale, zero point or offset.
QLX_INLINE float read_group_parameter(const StridedOperand& operand, int64_t index) {
  if (!operand.data) return 0;
  if (operand.dtype == DType::I8) return static_cast<const int8_t*>(operand.data)[index];
  if (operand.dtype == DType::F32) return static_cast<const float*>(operand.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(operand.data)[index];
  return operand.dtype == DType::BF16 ? widen<BFloat16>(bits) : widen<Float16>(bits);
}

// The chunk at `column` < depth. The scale of a per-channel format is left to the caller.
QLX_INLINE Chunk decode_weights(const PackedWeight& weight, int64_t channel, int32_t column) {
  const WeightFormat& format = weight.format;
  const int8_t* row = weight.values + channel * weight.row_stride;
  const int64_t index =
      format.group_size ? (column >> sycl::ctz(format.group_size)) * weight.channel_count + channel : channel;
  const float scale = format.group_size ? read_group_parameter(weight.scales, index) : 1.f;
  const float zero_point = read_group_parameter(weight.zero_points, index);
  Chunk values;
  if (format.value_type == ValueType::Int4) {
    const uint32_t nibbles =
        *reinterpret_cast<const uint32_t*>(row + column / 2) ^ get_xpu_xor_mask(format) * 0x01010101u;
    QLX_FOR_EACH(i, kChunkSize) values[i] = dequantize_weight(format, nibbles >> 4 * i & 15, scale, zero_point);
  } else {
    const auto bytes = *reinterpret_cast<const Vector<uint8_t, kChunkSize>*>(row + column);
    const auto decode_as = [&](ValueType type) QLX_LAMBDA {
      QLX_FOR_EACH(i, kChunkSize)
      values[i] = dequantize_weight({type, 0, ZeroPointType::Integer}, bytes[i], scale, zero_point);
    };
    format.value_type == ValueType::Int8 ? decode_as(ValueType::Int8) : decode_as(ValueType::Fp8E4M3);
  }
  return values;
}

QLX_INLINE float read_channel_scale(const PackedWeight& weight, int64_t channel) {
  return weight.format.group_size ? 1.f : read_value(weight.scales, channel);
}

// A work-group writes one row. With row_sums it decodes the row twice, the second time from the cache.
QLX_INLINE void embed_row(const EmbeddingArguments& p) {
  const int64_t position = get_item().get_group(0), index = read_index(p.indices, position);
  const int32_t depth = p.weight.depth;
  const bool exists = index >= 0 && index < p.weight.expert_count * p.weight.channel_count;
  const int64_t expert = exists ? index / p.weight.channel_count : 0, channel = index - expert * p.weight.channel_count;
  const PackedWeight weight = select_expert(p.weight, expert);
  const float scale = exists ? read_channel_scale(weight, channel) : 0.f;
  float correction = 0;
#pragma unroll 1
  for (int passes_left = exists && p.row_sums ? 1 : 0;; --passes_left) {
    float total = 0, total_weight = 0;
    for_each_chunk(depth, [&](int32_t column) QLX_LAMBDA {
      Chunk values = exists && column < depth ? decode_weights(weight, channel, column) * scale : 0.f;
      if (p.rotate) values = rotate_chunk<true>(values, column, depth);
      const Chunk factors = load_factors(exists ? p.factors : nullptr, column, depth);
      values *= factors;
      total += sum_chunk(truncate_chunk(values, depth - column));
      total_weight += sum_chunk(factors * factors);
      if (passes_left == 0)
        store(get_row_span(p.out, position, column, depth),
              correction == 0 ? values : values + correction * factors * factors);
    });
    if (passes_left == 0) return;
    total = sum_over_work_group(total);
    total_weight = sum_over_work_group(total_weight);
    correction = total_weight > 0 ? (p.row_sums[index] - total) / total_weight : 0.f;
  }
}

QLX_INLINE float apply_epilogue(const MatmulArguments& p, float y, int64_t row, int64_t input_row, int64_t expert,
                                int64_t channel) {
  const int64_t channel_count = p.weight.channel_count, stacked_channel = expert * channel_count + channel;
  if (p.row_sums) y += p.row_sums[stacked_channel];
  y *= p.terms.multipliers[input_row];
  y += read_value(p.bias, stacked_channel);
  if (p.other.data) y += read(p.other.data, p.other.dtype, row * p.other.row_stride + channel * p.other.column_stride);
  visit_function(p.post_op, [&](auto function) QLX_LAMBDA { y = function(y); });
  return p.gate ? y * p.gate[row * channel_count + channel] : y;
}

// Consecutive work-groups take consecutive rows of the same channels, so that they share weights through the cache.
QLX_INLINE void multiply_row(const MatmulArguments& p) {
  const sycl::nd_item<2> item = get_item<2>();
  const sycl::sub_group lanes = item.get_sub_group();
  const int32_t lane = lanes.get_local_linear_id(), depth = p.weight.depth;
  const int64_t row = item.get_group(1), input_row = row / p.experts.rows_per_input;

  const int64_t first_channel =
      item.get_group(0) * kChannelsPerWorkGroup + lanes.get_group_linear_id() * kChannelsPerSubGroup;
  const int64_t expert = p.experts.indices.data ? read_index(p.experts.indices, row) : 0;
  const bool exists = expert >= 0 && expert < p.weight.expert_count;
  const PackedWeight weight = select_expert(p.weight, exists ? expert : 0);

  // Products of int8 operands are exact in float32 within a chunk, and are then summed as integers.
  const bool is_integer_sum = p.x.dtype == DType::I8;
  Vector<float, kChannelsPerSubGroup> float_sums = 0;
  Vector<int32_t, kChannelsPerSubGroup> integer_sums = 0;
  const int32_t end = exists && first_channel < weight.channel_count ? depth : 0;
#pragma unroll 1
  for (int32_t column = lane * kChunkSize; column < end; column += kSubGroupSize * kChunkSize) {
    const Chunk x = load<TypeSet::FloatsAndBytes>(get_row_span(p.x, input_row, column, depth));
    QLX_FOR_EACH(c, kChannelsPerSubGroup) {
      const float sum =
          sum_chunk(x * decode_weights(weight, minimum(first_channel + c, weight.channel_count - 1), column));
      float_sums[c] += sum;
      integer_sums[c] += is_integer_sum ? static_cast<int32_t>(sum) : 0;
    }
  }
  float y = 0;
  QLX_FOR_EACH(c, kChannelsPerSubGroup) {
    const float float_sum = sycl::reduce_over_group(lanes, float{float_sums[c]}, sycl::plus<float>());
    const int32_t integer_sum = sycl::reduce_over_group(lanes, int32_t{integer_sums[c]}, sycl::plus<int32_t>());
    if (c == lane) y = is_integer_sum ? static_cast<float>(integer_sum) : float_sum;
  }
  const int64_t channel = first_channel + lane;
  if (lane >= kChannelsPerSubGroup || channel >= weight.channel_count) return;
  if (p.terms.scales) y *= p.terms.scales[input_row];
  y = exists ? apply_epilogue(p, y * read_channel_scale(weight, channel), row, input_row, expert, channel) : 0.f;
  write(p.out.data, p.out.dtype, row * p.out.row_stride + channel, y * p.out_inverse_scale,
        {p.out_zero_point, get_integer_range(p.out.dtype)});
}

}  // namespace qlx::xpu
