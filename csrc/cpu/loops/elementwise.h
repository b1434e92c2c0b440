// One span of an ElementwiseProblem, as stages over a buffer in L1. The common cases need a single stage.
#pragma once

#include "cpu/loops/arrays.h"

namespace qlx::cpu {
namespace {

template <class Real>
class ElementwiseStages {
 public:
  ElementwiseStages(const ElementwiseProblem& problem, const ElementwiseSpan& span)
      : p(problem), span(span), count(span.count), last_dim(problem.shape.rank - 1) {}

  void execute() {
    void* dst = advance(p.dst.data, p.dst.dtype, span.dst);
    const bool is_contiguous = p.dst.strides[last_dim] == 1;
    const bool is_in_place =
        kIsFloat32 && is_contiguous && p.dst.dtype == DType::F32 && p.sum_scale == 0 && equals(p.dst_scale, 1);
    Real* result = is_in_place ? static_cast<Real*>(dst) : values;

    const Real* v = load_source(has_function(p) ? values : result, is_in_place && !has_function(p));
    if (p.sum_scale != 0) {
      decode<Real>(dst, p.dst.dtype, p.dst.strides[last_dim], count, addends, 0, p.sum_scale);
      v = transform_values(v, [&](Real x, int64_t i) { return x + addends[i]; });
    }
    if constexpr (kIsFloat32) {
      if (has_function(p)) v = evaluate_function(v, result);
    }
    if (is_in_place) return;
    if (is_contiguous) return store_result(v, dst);
    alignas(64) char staged[kMaxSpanLength * sizeof(float)];
    store_result(v, staged);
    const int64_t bytes = get_element_bytes(p.dst.dtype);
    for (int64_t i = 0; i < count; ++i)
      __builtin_memcpy(advance(dst, p.dst.dtype, i * p.dst.strides[last_dim]), staged + i * bytes, bytes);
  }

 private:
  static constexpr bool kIsFloat32 = sizeof(Real) == sizeof(float);

  bool is_varying(const Parameter& parameter) const {
    return parameter.view.data && parameter.view.strides[last_dim] != 0;
  }

  static double read_first_value(const Parameter& parameter, int64_t offset) {
    return parameter.view.data ? read<double>(parameter.view.data, parameter.view.dtype, offset) : parameter.number;
  }

  void load_parameter(const Parameter& parameter, int64_t offset, Real* to) const {
    const View& view = parameter.view;
    if (!view.data) return decode<Real>(&parameter.number, DType::F64, 0, count, to);
    decode<Real>(advance(view.data, view.dtype, offset), view.dtype, view.strides[last_dim], count, to);
  }

  template <class Transform>
  const Real* transform_values(const Real* from, Transform transform, Real* to = nullptr) {
    to = to ? to : values;
    QLX_IVDEP
    for (int64_t i = 0, end = count; i < end; ++i) to[i] = transform(from[i], i);
    return to;
  }

  const Real* load_source(Real* to, bool must_copy) {
    const void* src = span.staged_src ? span.staged_src : advance(p.src.data, p.src.dtype, span.src);
    const int64_t stride = span.staged_src ? 1 : p.src.strides[last_dim];
    const bool rounds_difference = p.precision == Precision::ExactDifference;
    if (is_varying(p.src_scale) || is_varying(p.src_zero_point) || rounds_difference) {
      decode<Real>(src, p.src.dtype, stride, count, values);
      load_parameter(p.src_zero_point, span.src_zero_point, addends);
      load_parameter(p.src_scale, span.src_scale, factors);
      if (rounds_difference)
        return transform_values(
            values, [&](Real x, int64_t i) { return static_cast<float>(x - addends[i]) * factors[i]; }, to);
      return transform_values(values, [&](Real x, int64_t i) { return (x - addends[i]) * factors[i]; }, to);
    }
    if (kIsFloat32 && !must_copy && p.src.dtype == DType::F32 && stride == 1 && equals(p.src_scale, 1))
      return static_cast<const Real*>(src);
    decode<Real>(src, p.src.dtype, stride, count, to, read_first_value(p.src_zero_point, span.src_zero_point),
                 read_first_value(p.src_scale, span.src_scale));
    return to;
  }

  const float* evaluate_function(const float* x, float* to) {
    const float scale = p.function_scale;
    if (!p.gradient.data) return apply_function(p.function, scale, x, 0, to, 0, 1, count), to;
    const View& view = p.gradient;
    const float* gradient = view_as_floats(advance(view.data, view.dtype, span.gradient), view.dtype,
                                           view.strides[last_dim], count, addends);
    visit_derivative(p.function, [&](auto derivative) QLX_LAMBDA {
      QLX_IVDEP
      for (int64_t i = 0, end = count; i < end; ++i) to[i] = gradient[i] * scale * derivative(x[i]);
    });
    return to;
  }

  void store_result(const Real* v, void* to) {
    if (p.stochastic) return store_stochastically(v, to);
    if (is_varying(p.dst_scale) || is_varying(p.dst_zero_point)) {
      load_parameter(p.dst_scale, span.dst_scale, factors);
      v = transform_values(v, [&](Real x, int64_t i) { return x * (1 / factors[i]); });
      if (is_integer(p.dst.dtype)) {
        load_parameter(p.dst_zero_point, span.dst_zero_point, addends);
        v = transform_values(v,
                             [&](Real x, int64_t i) { return (p.round_last ? x : round_half_even(x)) + addends[i]; });
      }
      return encode<Real>(v, count, to, p.dst.dtype, 1, {0, p.range});
    }
    const auto inverse = static_cast<Real>(1 / read_first_value(p.dst_scale, span.dst_scale));
    const auto zero_point = static_cast<Real>(read_first_value(p.dst_zero_point, span.dst_zero_point));
    if (p.round_last && zero_point != 0) {
      return encode<Real>(transform_values(v, [=](Real x, int64_t) { return x * inverse + zero_point; }), count, to,
                          p.dst.dtype, 1, {0, p.range});
    }
    encode<Real>(v, count, to, p.dst.dtype, inverse, {to_zero_point(zero_point, p.dst.dtype), p.range});
  }

  void store_stochastically(const Real* v, void* to) const {
    visit_narrow_float(p.dst.dtype, [&](auto codec) QLX_LAMBDA {
      using C = decltype(codec);
      auto* __restrict stored = static_cast<typename C::Storage*>(to);
      const uint64_t seed = p.seed;
      const auto high = static_cast<uint32_t>(span.dst >> 32), low = static_cast<uint32_t>(span.dst);
      for (uint32_t i = 0, end = static_cast<uint32_t>(count); i < end; ++i) {
        const uint32_t random = generate_random_bits(seed, high + (low + i < low), low + i);
        stored[i] = static_cast<typename C::Storage>(
            narrow_stochastically<typename C::Format>(static_cast<float>(v[i]), random));
      }
    });
  }

  const ElementwiseProblem& p;
  const ElementwiseSpan& span;
  const int64_t count;
  const int last_dim;
  alignas(64) Real values[kMaxSpanLength], addends[kMaxSpanLength], factors[kMaxSpanLength];
};

void run_elementwise(const ElementwiseProblem& problem, const ElementwiseSpan& span) {
  if (problem.precision == Precision::Single) return ElementwiseStages<float>(problem, span).execute();
  ElementwiseStages<double>(problem, span).execute();
}

}  // namespace
}  // namespace qlx::cpu
