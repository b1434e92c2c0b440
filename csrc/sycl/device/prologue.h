// A work-group runs the prologue of one row. It reads the row once, into a buffer in which each work-item
// accesses only its own chunks.
#pragma once

#include "sycl/device/rotation.h"

namespace qlx::xpu {

class RowPrologue {
 public:
  QLX_LAMBDA RowPrologue(const PrologueArguments& arguments, float* buffer)
      : p_(arguments), in_(arguments.input), buffer_(buffer), row_(get_item().get_group(0)), depth_(in_.depth) {}

  QLX_LAMBDA void run() const {
    int32_t largest = update([&](Chunk, int32_t column) QLX_LAMBDA { return load(get_span(in_.x, column)); });
    if (in_.norm.kind != NormKind::None) largest = normalize();
    const float prescale = in_.dynamic ? get_row_prescale(largest) : 1.f;
    const float mean = in_.remove_mean ? compute_weighted_mean(prescale) : 0.f;
    if (prescale != 1 || in_.remove_mean || in_.factors || in_.rotate) {
      largest = update([&](Chunk x, int32_t column) QLX_LAMBDA {
        x = (x * prescale - mean) * load_factors(in_.factors, column, depth_);
        return in_.rotate ? rotate_chunk<false>(x, column, depth_) : x;
      });
    }
    const bool is_rounded_per_row = is_byte_integer(p_.out.dtype) && !p_.block_scales;
    const RowScale scale = compute_row_scale(in_, row_, is_rounded_per_row ? largest : round_range(largest), prescale);
    const SplitScale split = split_row_scale(scale.value, mean / prescale, largest == 0);
    write_values(scale.inverse, split.value);
    if (get_item().get_local_id(0) != 0) return;
    if (p_.terms.scales) p_.terms.scales[row_] = split.value;
    if (p_.terms.multipliers) p_.terms.multipliers[row_] = split.multiplier;
    if (p_.terms.nan_mask) p_.terms.nan_mask[row_] = scale.value == scale.value ? 0.f : kNan;
  }

 private:
  QLX_LAMBDA Chunk& get_chunk(int32_t column) const { return *reinterpret_cast<Chunk*>(buffer_ + column); }
  QLX_LAMBDA Span get_span(const Matrix& matrix, int32_t column) const {
    return get_row_span(matrix, row_, column, depth_);
  }

  // Replaces each chunk with `transform(chunk, column)`, and returns the row's largest get_magnitude_bits().
  template <class Transform>
  QLX_LAMBDA int32_t update(Transform transform) const {
    int32_t largest = 0;
    for_each_chunk(p_.padded_depth, [&](int32_t column) QLX_LAMBDA {
      const Chunk values = truncate_chunk(transform(get_chunk(column), column), depth_ - column);
      largest = maximum(largest, get_max_magnitude_bits(values));
      get_chunk(column) = values;
    });
    return sycl::reduce_over_group(get_item().get_group(), largest, sycl::maximum<int32_t>());
  }

  template <class Term>
  QLX_LAMBDA float sum(Term term) const {
    float total = 0;
    for_each_chunk(p_.padded_depth, [&](int32_t column) QLX_LAMBDA {
      total += sum_chunk(truncate_chunk(term(get_chunk(column)), depth_ - column));
    });
    return sum_over_work_group(total);
  }

  QLX_LAMBDA Chunk load_operand(const StridedOperand& operand, int32_t column) const {
    if (!operand.data) return operand.number;
    return load({operand.data, operand.dtype, column * operand.stride, operand.stride, depth_ - column});
  }

  QLX_LAMBDA float compute_weighted_mean(float prescale) const {
    float total = 0, total_weight = 0;
    for_each_chunk(p_.padded_depth, [&](int32_t column) QLX_LAMBDA {
      const Chunk factors = load_factors(in_.factors, column, depth_);
      total += sum_chunk(get_chunk(column) * prescale * (factors * factors));
      total_weight += sum_chunk(factors * factors);
    });
    total = sum_over_work_group(total);
    total_weight = sum_over_work_group(total_weight);
    return total_weight > 0 ? total / total_weight : 0.f;
  }

  QLX_LAMBDA int32_t normalize() const {
    const Norm& norm = in_.norm;
    const float mean = norm.kind == NormKind::Layer ? sum([](Chunk x) QLX_LAMBDA { return x; }) / depth_ : 0.f;

    const float sum_of_squares = sum([&](Chunk x) QLX_LAMBDA { return (x - mean) * (x - mean); });
    const float inverse_deviation = compute_inverse_deviation(sum_of_squares, depth_, norm.epsilon);
    return update([&](Chunk x, int32_t column) QLX_LAMBDA {
      const Chunk weight = load_operand(norm.weight, column), bias = load_operand(norm.bias, column);
      QLX_FOR_EACH(i, kChunkSize) x[i] = mul_add((x[i] - mean) * inverse_deviation, weight[i], bias[i]);
      if (norm.out.data) store(get_span(norm.out, column), x);
      return x;
    });
  }

  // The range whose scale is the power of two that maps `largest` into [64, 128).
  QLX_INLINE int32_t round_range(int32_t largest) {
    return get_magnitude_bits(bits_to_float(largest & kInfinityBits) * (kMaxQuantizedMagnitude / 64));
  }

  QLX_LAMBDA void write_values(float inverse_scale, float row_scale) const {
    const Saturation saturation{read_zero_point(in_.zero_point, row_), get_integer_range(p_.out.dtype)};
    const int32_t padded_depth = p_.padded_depth, block_size = in_.block_size;
    for_each_chunk(padded_depth, [&](int32_t column) QLX_LAMBDA {
      Chunk values = get_chunk(column) * inverse_scale;
      if (p_.block_scales) {
        const RowScale scale = compute_block_scale(get_block_max_magnitude_bits(values, block_size));
        if (column % block_size == 0 && column < padded_depth)
          p_.block_scales[row_ * (padded_depth / block_size) + column / block_size] = scale.value * row_scale;
        values *= scale.inverse;
      } else if (!p_.terms.scales) {
        values *= row_scale;
      }
      store<TypeSet::FloatsAndBytes>(get_row_span(p_.out, row_, column, padded_depth), values, saturation);
    });
  }

  QLX_LAMBDA SplitScale split_row_scale(float scale, float mean, bool is_zero_row) const {
    if (!p_.terms.multipliers) return {scale, 1.f};
    if (!in_.remove_mean) return split_scale(scale);
    if (is_zero_row) return {0.f, mean};
    // The mean is a divisor, so one near 0 is replaced with one that is still negligible beside the scale.
    const float min_mean = maximum(scale * 0x1p-20f, 0x1p-149f);
    if (magnitude(mean) < min_mean) mean = min_mean;
    return {scale / mean, mean};
  }

  const PrologueArguments& p_;
  const Activations& in_;
  float* const buffer_;
  const int64_t row_;
  const int32_t depth_;
};

}  // namespace qlx::xpu
