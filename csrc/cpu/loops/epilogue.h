// From a tile's products to the output, while the tile is in L1.
#pragma once

#include "cpu/loops/row_quantizer.h"

namespace qlx::cpu {
namespace {

// The corrections may each overflow 32 bits; the corrected sum does not.
QLX_INLINE int32_t multiply_wrapping(int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) * static_cast<uint32_t>(b));
}
QLX_INLINE int32_t subtract_wrapping(int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) - static_cast<uint32_t>(b));
}

QLX_INLINE void load_floats(const StridedOperand& values, int64_t first, int64_t count, float* to) {
  const float* floats = view_as_floats(values, first, count, to);
  if (floats != to) __builtin_memcpy(to, floats, count * sizeof(float));
}

void load_column_parameters(const Activations& in, const PreparedRows& rows, const Layer& layer, int64_t first,
                            int64_t count, ColumnParameters& c) {
  const Weight& w = layer.weight;
  c.first_channel = first;
  c.has_row_corrections = rows.has_sums || in.zero_point.stride != 0;
  load_floats(layer.bias, first, count, c.biases);
  if (w.format.group_size != 0) return;
  if (w.format.value_type == ValueType::Fp8E4M3) {
    for (int64_t i = count; i % kPanelWidth != 0; ++i) c.scales[i] = 0;
    return load_floats(layer.scale, first, count, c.scales);
  }
  __builtin_memcpy(c.sums, w.data + get_channel_sums_offset(w.channel_count, w.depth) + first * sizeof(int32_t),
                   count * sizeof(int32_t));
  if (c.has_row_corrections) {
    const float* zero_points = view_as_floats(layer.zero_point, first, count, c.scales);
    for (int64_t i = 0; i < count; ++i) c.zero_points[i] = to_zero_point(zero_points[i]);
  }
  const int32_t shared_zero_point = c.has_row_corrections ? 0 : get_prepared_zero_point(in, 0, rows.dtype);
  for (int64_t i = 0; i < count; ++i) c.offsets[i] = multiply_wrapping(shared_zero_point, c.sums[i]);
  load_floats(layer.scale, first, count, c.scales);
}

// Rows of floats, in the output or in a buffer.
struct FloatRows {
  float* data;
  int64_t stride;
};

void subtract_row_corrections(const PreparedRows& rows, const ColumnParameters& c, const Products& p) {
  int32_t* __restrict values = p.values;
  for (int64_t r = 0; r < p.row_count; ++r) {
    const RowParameters& row = rows.parameters[p.row + r];
    for (int64_t term = 0; term < rows.term_count; ++term, values += kTileColumns) {
      const int32_t zero_point = row.zero_point, sum = row.sums[term];
      for (int64_t i = 0; i < p.column_count; ++i) {
        values[i] = subtract_wrapping(subtract_wrapping(values[i], multiply_wrapping(zero_point, c.sums[p.column + i])),
                                      multiply_wrapping(sum, c.zero_points[p.column + i]));
      }
    }
  }
}

// to = scaled products + bias + mean * row_sums. `count` is a constant for whole tiles, whose loops then unroll.
template <bool HasMean>
QLX_INLINE void scale_products(const Layer& layer, const PreparedRows& rows, const ColumnParameters& c,
                               const Products& p, int64_t count, FloatRows to) {
  const int32_t* __restrict offsets = c.offsets + p.column, * __restrict sums = p.values;
  const float* __restrict scales = c.scales + p.column, * __restrict biases = c.biases + p.column;
  const float* __restrict row_sums = HasMean ? layer.row_sums + c.first_channel + p.column : nullptr;
  const RowParameters* parameters = rows.parameters + p.row;
  const int64_t row_count = p.row_count, row_step = rows.term_count * kTileColumns;
  const auto write_rows = [&](auto compute) QLX_LAMBDA {
    float* __restrict y = to.data;
    for (int64_t r = 0; r < row_count; ++r, y += to.stride, sums += row_step) {
      const RowParameters row = parameters[r];
      QLX_IVDEP
      for (int64_t i = 0; i < count; ++i)
        y[i] = compute(row, i, HasMean ? mul_add(row.mean, row_sums[i], biases[i]) : biases[i]);
    }
  };
  const auto get_float = [&](int64_t i, int term)
                             QLX_LAMBDA { return __builtin_bit_cast(float, sums[i + term * kTileColumns]); };
  const auto get_integer = [&](int64_t i, int term) QLX_LAMBDA {
    return static_cast<float>(subtract_wrapping(sums[i + term * kTileColumns], offsets[i]));
  };
  bool has_extreme_row = false;
  for (int64_t r = 0; r < row_count; ++r) has_extreme_row |= parameters[r].multiplier != 1;

  if (!is_per_channel_int8(layer.weight.format)) {
    if (rows.term_count == 1)
      return write_rows([&](RowParameters row, int64_t i, float bias)
                            QLX_LAMBDA { return mul_add(get_float(i, 0), row.multiplier, bias); });
    write_rows([&](RowParameters row, int64_t i, float bias)
                   QLX_LAMBDA { return mul_add(get_float(i, 0) + get_float(i, 1), row.multiplier, bias); });
  } else if (rows.term_count == 2) {
    write_rows([&](RowParameters row, int64_t i, float bias) QLX_LAMBDA {
      const float sum = mul_add(get_integer(i, 1), 1 / kSecondTermFactor, get_integer(i, 0));
      return mul_add(sum * row.scale * scales[i], row.multiplier, bias);
    });
  } else if (has_extreme_row) {
    // The tile's other rows must round as they do without it.
    write_rows([&](RowParameters row, int64_t i, float bias) QLX_LAMBDA {
      const float sum = get_integer(i, 0) * row.scale;
      return row.multiplier == 1 ? mul_add(sum, scales[i], bias) : mul_add(sum * scales[i], row.multiplier, bias);
    });
  } else {
    write_rows([&](RowParameters row, int64_t i, float bias)
                   QLX_LAMBDA { return mul_add(get_integer(i, 0) * row.scale, scales[i], bias); });
  }
}

QLX_INLINE void add_other(const Addend& other, int64_t row, int64_t column, int64_t row_count, int64_t column_count,
                          FloatRows to) {
  const float scale = other.scale, zero_point = other.zero_point;
  for (int64_t r = 0; r < row_count; ++r) {
    float buffer[kTileColumns];
    const int64_t offset = get_element_offset(other.rows, other.values, row + r) + column * other.column_stride;
    const float* values = view_as_floats(advance(other.values.data, other.values.dtype, offset), other.values.dtype,
                                         other.column_stride, column_count, buffer);
    float* y = to.data + r * to.stride;
    QLX_IVDEP
    for (int64_t i = 0; i < column_count; ++i) y[i] = mul_add(values[i] - zero_point, scale, y[i]);
  }
}

QLX_INLINE void apply_epilogue_to_columns(const Layer& layer, const PreparedRows& rows, const ColumnParameters& c,
                                          const Products& p, int64_t count) {
  alignas(64) float buffer[kMaxTileRows * kTileColumns];
  const int64_t row = rows.first_row + p.row, column = c.first_channel + p.column;
  const bool is_gate = !layer.out.data, is_in_place = !is_gate && layer.out.dtype == DType::F32 && !rows.output_rows;
  const FloatRows result =
      is_in_place ? FloatRows{static_cast<float*>(get_address(layer.out, row, column)), layer.out.row_stride}
                  : FloatRows{is_gate ? p.gate : buffer, kTileColumns};
  const bool has_function = layer.post_op.kind != FunctionKind::None;
  const FloatRows sum = has_function ? FloatRows{buffer, kTileColumns} : result;

  if (c.has_row_corrections) subtract_row_corrections(rows, c, p);
  if (layer.row_sums) {
    scale_products<true>(layer, rows, c, p, count, sum);
  } else {
    scale_products<false>(layer, rows, c, p, count, sum);
  }
  if (layer.other.values.data) add_other(layer.other, row, column, p.row_count, count, sum);
  if (has_function)
    apply_function(layer.post_op, 1.f, sum.data, sum.stride, result.data, result.stride, p.row_count, count);
  const int64_t gate_stride = layer.gate ? layer.out.row_stride : kTileColumns;
  const float* gate = layer.gate ? layer.gate + row * gate_stride + column : p.gate;
  if (is_gate || (is_in_place && !gate)) return;
  for (int64_t r = 0; r < p.row_count; ++r) {
    float* y = result.data + r * result.stride;
    if (gate) {
      QLX_IVDEP
      for (int64_t i = 0; i < count; ++i) y[i] *= gate[r * gate_stride + i];
    }
    if (!is_in_place) {
      encode(y, count, get_address(layer.out, get_output_row(rows, p.row + r), column), layer.out.dtype,
             layer.out_inverse_scale, {layer.out_zero_point, get_integer_range(layer.out.dtype)});
    }
  }
}

void apply_epilogue(const Layer& layer, const PreparedRows& rows, const ColumnParameters& c, const Products& p) {
  if (p.column_count == kTileColumns) return apply_epilogue_to_columns(layer, rows, c, p, kTileColumns);
  apply_epilogue_to_columns(layer, rows, c, p, p.column_count);
}

}  // namespace
}  // namespace qlx::cpu
