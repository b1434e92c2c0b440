// A work-group quantizes one row. Each sub-group takes whole rotation blocks, four values a lane.
#pragma once

#include <sycl/sycl.hpp>

#include "core/row_quantization.h"
#include "sycl/device/arguments.h"
#include "sycl/device/floats.h"

namespace qlx::xpu {

struct SubGroupLanes {
  static constexpr int kWidth = kSubGroup;
  sycl::sub_group group;

  template <int Distance>
  float butterfly(float v) const {
    const float partner = sycl::permute_group_by_xor(group, v, Distance);
    return group.get_local_linear_id() & Distance ? partner - v : partner + v;
  }
};

class RowQuantizer {
 public:
  RowQuantizer(const Activations& in, sycl::nd_item<1> item) : in_(in), item_(item), row_(item.get_group_linear_id()) {
    if (in.norm.kind == NormKind::Layer) mean_ = sum([](float x) { return x; }) / static_cast<float>(in.depth);
    if (in.norm.kind != NormKind::None) {
      inverse_deviation_ =
          inverse_deviation(sum([&](float x) { return (x - mean_) * (x - mean_); }), in.depth, in.norm.epsilon);
    }
  }

  // The row is transformed twice, which is cheaper than keeping it: the second read hits the cache.
  float quantize_into(const Matrix& out) const {
    int32_t largest = 0;
    for_each_value(in_.norm.out.data, [&](int64_t, float v) { largest = maximum(largest, magnitude_bits(v)); });
    const RowScale scale =
        scale_of_row(in_, row_, sycl::reduce_over_group(item_.get_group(), largest, sycl::maximum<int32_t>()));
    const Saturation saturation{integer_at(in_.zero_point, row_), range_of(out.dtype)};
    auto* to = static_cast<uint8_t*>(element(out, row_, 0));
    for_each_value(
        false, [&](int64_t k, float v) { to[k] = Codec<DType::U8, uint8_t>::encode(v * scale.inverse, saturation); });
    return scale.value;
  }

 private:
  float load(int64_t k) const { return read_float(in_.x.data, in_.x.dtype, row_ * in_.x.row_stride + k); }

  template <class Term>
  float sum(Term term) const {
    float total = 0;
    for (int64_t k = item_.get_local_id(0); k < in_.depth; k += item_.get_local_range(0)) total += term(load(k));
    return sycl::reduce_over_group(item_.get_group(), total, sycl::plus<float>());
  }

  float normalized(int64_t k, bool keep) const {
    const Norm& norm = in_.norm;
    if (norm.kind == NormKind::None) return load(k);
    const float v = mul_add((load(k) - mean_) * inverse_deviation_, float_at(norm.weight, k), float_at(norm.bias, k));
    if (keep) write_float(norm.out.data, norm.out.dtype, row_ * norm.out.row_stride + k, v);
    return v;
  }

  template <class Use>
  void for_each_value(bool keep_norm, Use use) const {
    constexpr int kValues = kRotationBlock / kSubGroup;
    const SubGroupLanes lanes{item_.get_sub_group()};
    const int lane = lanes.group.get_local_linear_id();
    const int64_t step = lanes.group.get_group_linear_range() * kRotationBlock;
    for (int64_t first = lanes.group.get_group_linear_id() * kRotationBlock; first < in_.depth; first += step) {
      const bool rotate = in_.rotate && first + kRotationBlock <= in_.depth;
      float block[kValues];
#pragma unroll
      for (int v = 0, at = lane; v < kValues; ++v, at += kSubGroup) {
        block[v] =
            first + at < in_.depth ? normalized(first + at, keep_norm) * (rotate ? rotation_factor(at) : 1.f) : 0.f;
      }
      if (rotate) hadamard(lanes, block);
#pragma unroll
      for (int v = 0, at = lane; v < kValues; ++v, at += kSubGroup) {
        if (first + at < in_.depth) use(first + at, block[v]);
      }
    }
  }

  const Activations& in_;
  const sycl::nd_item<1> item_;
  const int64_t row_;
  float mean_ = 0, inverse_deviation_ = 1;
};

}  // namespace qlx::xpu
