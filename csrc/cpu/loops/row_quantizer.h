// Converts activations to the representation that a micro-kernel reads.
#pragma once

#include "cpu/loops/prologue.h"

namespace qlx::cpu {
namespace {

void quantize_rows(const RowQuantizationProblem& p, int64_t begin, int64_t end, float* buffer) {
  const Prologue prologue(p.input, buffer);
  // Not constants: with those, GCC replaces the minimum and maximum with slower blends.
  const Saturation saturation{read_zero_point(p.input.zero_point, 0), get_integer_range(p.input.quantized)};
  for (int64_t row = begin; row < end; ++row) {
    const TransformedRow x = prologue.transform_row(row, true);
    const RowScale scale = compute_row_scale(p.input, row, x.largest, x.prescale);
    encode(x.values, p.input.depth, get_address(p.out, row, 0), DType::U8, scale.inverse, saturation);
    p.scales[row] = scale.value;
  }
}

// Converting activations to the micro-kernel's signedness shifts both them and their zero point.
QLX_INLINE int32_t get_prepared_zero_point(const Activations& in, int64_t row, DType prepared) {
  return read_zero_point(in.zero_point, row) + get_integer_range(prepared).low - get_integer_range(in.quantized).low;
}

int32_t sum_centered_row(const uint8_t* row, DType dtype, int64_t depth, int32_t zero_point) {
  const uint8_t to_unsigned = dtype == DType::I8 ? 0x80 : 0;
  uint32_t sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += static_cast<uint8_t>(row[k] ^ to_unsigned);
  return static_cast<int32_t>(sum - static_cast<uint32_t>(depth * (zero_point + to_unsigned)));
}

// What to quantize to 127, as get_magnitude_bits(): the row's largest magnitude, or up to a third more. Only rows
// without large outliers get more, and those have the smallest relative error to begin with.
int32_t add_headroom(const TransformedRow& x, int64_t depth, float preferred_rms) {
  if (preferred_rms == 0 || is_extreme(x.largest, 48)) return x.largest;
  const float largest = bits_to_float(x.largest),
              rms =
                  __builtin_sqrtf(sum_terms(x.values, depth, [](auto v) { return v * v; }) / static_cast<float>(depth));
  return get_magnitude_bits(clamp(rms * kMaxQuantizedMagnitude / preferred_rms, largest, largest * (4.f / 3)));
}

// For per-channel int8 weights.
RowParameters quantize_whole_row(const Activations& in, const Prologue& prologue, int64_t row, const PreparedRows& out,
                                 uint8_t* to, float* buffer, bool write_norm) {
  RowParameters parameters{.zero_point = get_prepared_zero_point(in, row, out.dtype)};
  SplitScale split;
  if (is_byte_integer(in.x.dtype)) {
    const auto* from = static_cast<const uint8_t*>(get_address(in.x, row, 0));
    const uint8_t sign_flip = in.quantized == out.dtype ? 0 : 0x80;
    QLX_IVDEP
    for (int64_t k = 0, depth = in.depth; k < depth; ++k) to[k] = from[k] ^ sign_flip;
    split = split_scale(read_value(in.scale, row));
  } else {
    const TransformedRow x = prologue.transform_row(row, write_norm);
    const RowScale scale = compute_row_scale(in, row, add_headroom(x, in.depth, out.preferred_rms), x.prescale);
    const Saturation saturation{parameters.zero_point, get_integer_range(out.dtype)};
    encode(x.values, in.depth, to, DType::U8, scale.inverse, saturation);
    if (out.term_count == 2) {
      QLX_IVDEP
      for (int64_t k = 0; k < in.depth; ++k) buffer[k] = compute_second_term(x.values[k] * scale.inverse);
      encode(buffer, in.depth, to + out.row_stride, DType::U8, 1.f, saturation);
    }
    split = split_scale(scale.value);
    parameters.mean = x.mean;
  }
  parameters.scale = split.value;
  parameters.multiplier = split.multiplier;
  for (int64_t term = 0; out.has_sums && term < out.term_count; ++term)
    parameters.sums[term] = sum_centered_row(to + term * out.row_stride, out.dtype, in.depth, parameters.zero_point);
  return parameters;
}

// Returns the sum of the int8 values.
template <int Term, int BlockSize>
QLX_INLINE float quantize_block(const float* __restrict values, float inverse_scale, uint8_t* __restrict to) {
  int32_t rounded[BlockSize], sum = 0;
  for (int k = 0; k < BlockSize; ++k) {
    const float scaled = values[k] * inverse_scale;
    const float term = Term == 0 ? scaled : clamp(compute_second_term(scaled), -127.f, 127.f);
    rounded[k] = extract_shifted_integer(term + kIntegerShift);
    sum += rounded[k] = static_cast<int8_t>(rounded[k]);
  }
  for (int k = 0; k < BlockSize; ++k) to[k] = static_cast<uint8_t>(rounded[k]);
  return static_cast<float>(sum);
}

// For grouped weights. `values` is padded with zeros to whole blocks.
template <int BlockSize>
void quantize_blocks(const float* values, int64_t depth, const PreparedRows& out, uint8_t* to) {
  auto* first_terms = reinterpret_cast<BlockParameters*>(to + get_padded_depth(depth));
  const int64_t block_count = ceil_div(depth, BlockSize);
  // The scales take a loop of their own, so that their reductions and divisions overlap. It keeps the inverse in `sum`.
  for (int64_t block = 0; block < block_count; ++block) {
    const RowScale scale = compute_block_scale(find_max_magnitude(values + block * BlockSize, BlockSize));
    first_terms[block] = {scale.value, scale.inverse};
  }
  for (int64_t block = 0; block < block_count; ++block, values += BlockSize) {
    const auto [scale, inverse_scale] = first_terms[block];
    first_terms[block].sum = quantize_block<0, BlockSize>(values, inverse_scale, to + block * BlockSize);
    if (out.term_count == 1) continue;
    uint8_t* second = to + out.row_stride;
    reinterpret_cast<BlockParameters*>(second + get_padded_depth(depth))[block] = {
        scale / kSecondTermFactor, quantize_block<1, BlockSize>(values, inverse_scale, second + block * BlockSize)};
  }
}

// For the formats whose tiles apply the scales.
RowParameters prepare_scaled_row(const Activations& in, const Prologue& prologue, int64_t row, const PreparedRows& out,
                                 uint8_t* to, float* buffer, bool write_norm) {
  const TransformedRow x = prologue.transform_row(row, write_norm);
  const int64_t padding = get_padded_depth(in.depth) - in.depth;
  float* padded = out.dtype == DType::F32 ? reinterpret_cast<float*>(to) : buffer;
  if (x.values != padded && in.depth > 0) __builtin_memcpy(padded, x.values, in.depth * sizeof(float));
  if (padding > 0) __builtin_memset(padded + in.depth, 0, padding * sizeof(float));
  if (in.block_size != 0) (in.block_size == 32 ? quantize_blocks<32> : quantize_blocks<64>)(padded, in.depth, out, to);
  return {.multiplier = x.largest < static_cast<int32_t>(kInfinityBits) ? 1.f / x.prescale : kNan, .mean = x.mean};
}

void prepare_rows(const Activations& in, const PreparedRows& out, int64_t begin, int64_t end, float* buffer,
                  bool write_norm) {
  const Prologue prologue(in, buffer);
  const auto prepare_row = in.block_size == 0 && out.dtype != DType::F32 ? quantize_whole_row : prepare_scaled_row;
  for (int64_t r = begin; r < end; ++r) {
    const int64_t row = out.output_rows ? out.output_rows[r] / out.rows_per_input : out.first_row + r;
    uint8_t* to = out.values + r * out.term_count * out.row_stride;
    out.parameters[r] = prepare_row(in, prologue, row, out, to, buffer, write_norm);
  }
}

}  // namespace
}  // namespace qlx::cpu
