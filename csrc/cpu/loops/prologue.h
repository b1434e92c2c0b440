// The float steps before quantization, one row at a time so that each pass after the first stays in L1.
#pragma once

#include "cpu/loops/rotation.h"

namespace qlx::cpu {
namespace {

void normalize_row(const Norm& norm, const float* x, int64_t depth, float* to) {
  const float mean =
      norm.kind == NormKind::Layer ? sum_terms(x, depth, [](auto v) { return v; }) / static_cast<float>(depth) : 0.f;
  const float scale = compute_inverse_deviation(sum_terms(x, depth, [=](auto v) { return (v - mean) * (v - mean); }),
                                                depth, norm.epsilon);
  for (int64_t k = 0; k < depth; k += kMaxSpanLength) {
    const int64_t count = minimum(kMaxSpanLength, depth - k);
    float weight_buffer[kMaxSpanLength], bias_buffer[kMaxSpanLength];
    const float *weight = view_as_floats(norm.weight, k, count, weight_buffer),
                *bias = view_as_floats(norm.bias, k, count, bias_buffer);
    QLX_IVDEP
    for (int64_t i = 0; i < count; ++i) to[k + i] = mul_add((x[k + i] - mean) * scale, weight[i], bias[i]);
  }
}

// The row as float32, after the norm: in place or in `buffer`.
const float* load_row(const Activations& in, int64_t row, float* buffer, bool write_norm) {
  const float* x = view_as_floats(get_address(in.x, row, 0), in.x.dtype, 1, in.depth, buffer);
  if (in.norm.kind == NormKind::None) return x;
  normalize_row(in.norm, x, in.depth, buffer);
  if (write_norm && in.norm.out.data)
    encode(buffer, in.depth, get_address(in.norm.out, row, 0), in.norm.out.dtype, 1.f, {});
  return buffer;
}

// The sum of the mean's weights, which are the squared factors.
QLX_INLINE float sum_mean_weights(const float* factors, int64_t depth) {
  return factors ? sum_terms(factors, depth, [](auto f) { return f * f; }) : static_cast<float>(depth);
}

float sum_weighted_row(const float* x, const float* factors, int64_t depth) {
  if (!factors) return sum_terms(x, depth, [](auto v) { return v; });
  Floats sums[4] = {};
  int64_t k = 0;
  for (; k + 4 * kLanes <= depth; k += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      const Floats f = as_vectors(factors + k)[v];
      sums[v] = mul_add(f * f, as_vectors(x + k)[v], sums[v]);
    }
  }
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; k < depth; ++k) sum += factors[k] * factors[k] * x[k];
  return sum;
}

// to = rotation((from - mean) * factors). Returns the largest get_magnitude_bits() of the result.
// `from` and `to` may be the same. Prefetches `next_row` meanwhile.
template <bool HasFactors, bool Rotate>
int32_t transform_values(const Activations& in, const float* from, float mean, float* to, const char* next_row) {
  const float* factors = in.factors;
  const int64_t depth = in.depth, lines_per_block = get_element_bytes(in.x.dtype);
  Integers maxima = {};
  int64_t k = 0;
  for (; k + kRotationBlock <= depth; k += kRotationBlock) {
    for (int64_t line = 0; line < lines_per_block; ++line, next_row += kCacheLine) __builtin_prefetch(next_row, 0, 2);
    Floats block[kVectorsPerRotation];
#pragma GCC unroll 16
    for (int v = 0; v < kVectorsPerRotation; ++v) {
      block[v] = as_vectors(from + k)[v] - mean;
      if constexpr (HasFactors) block[v] *= as_vectors(factors + k)[v];
    }
    if constexpr (Rotate) rotate_block(block);
#pragma GCC unroll 16
    for (int v = 0; v < kVectorsPerRotation; ++v) {
      as_vectors(to + k)[v] = block[v];
      maxima = max_lanes(maxima, Integers(block[v]) & INT32_MAX);
    }
  }
  int32_t largest = reduce(maxima, [](Integers a, Integers b) QLX_LAMBDA { return max_lanes(a, b); });
  for (; k < depth; ++k)
    largest = maximum(largest, get_magnitude_bits(to[k] = (from[k] - mean) * (HasFactors ? factors[k] : 1.f)));
  return largest;
}

// `values` and `largest` are multiplied by `prescale`, and `mean` is not.
struct TransformedRow {
  const float* values;
  int32_t largest;
  float mean = 0, prescale = 1;
};

class Prologue {
 public:
  Prologue(const Activations& in, float* buffer)
      : in_(in), buffer_(buffer), mean_weight_sum_(in.remove_mean ? sum_mean_weights(in.factors, in.depth) : 0) {}

  // The result is valid until the next call.
  TransformedRow transform_row(int64_t row, bool write_norm) const {
    const TransformedRow result = transform_loaded(row, load_row(in_, row, buffer_, write_norm));
    return in_.dynamic && result.largest != 0 && is_extreme(result.largest, 56) ? transform_extreme(row, result.largest)
                                                                                : result;
  }

 private:
  TransformedRow transform_loaded(int64_t row, const float* x) const {
    if (!in_.rotate && !in_.factors && !in_.remove_mean) return {x, find_max_magnitude(x, in_.depth)};
    const float mean = mean_weight_sum_ > 0 ? sum_weighted_row(x, in_.factors, in_.depth) / mean_weight_sum_ : 0.f;
    const auto transform = in_.factors ? (in_.rotate ? transform_values<true, true> : transform_values<true, false>)
                                       : (in_.rotate ? transform_values<false, true> : transform_values<false, false>);
    const auto* next_row = static_cast<const char*>(get_address(in_.x, minimum(row + 2, in_.row_count - 1), 0));
    return {buffer_, transform(in_, x, mean, buffer_, next_row), mean};
  }

  __attribute__((noinline)) TransformedRow transform_extreme(int64_t row, int32_t largest) const {
    const float* x = load_row(in_, row, buffer_, false);
    float prescale = get_row_prescale(largest);
    // Small factors can make a large input small, and scaling that input up would overflow.
    if (prescale > 1 && get_row_prescale(find_max_magnitude(x, in_.depth)) < 1) prescale = 1;
    for (int64_t k = 0; k < in_.depth; ++k) buffer_[k] = x[k] * prescale;
    const TransformedRow result = transform_loaded(row, buffer_);
    return {result.values, result.largest, result.mean / prescale, prescale};
  }

  const Activations& in_;
  float* const buffer_;
  const float mean_weight_sum_;
};

}  // namespace
}  // namespace qlx::cpu
