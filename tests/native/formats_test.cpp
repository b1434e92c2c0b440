// Every weight format through packing, the tiles, experts and embedding.
#include <cmath>

#include "harness.h"

namespace qlx::testing {
namespace {

constexpr int64_t kExpertCount = 2;

// A stack of experts whose scales are powers of two, so that small products are exact in float32.
class RandomWeight {
 public:
  RandomWeight(cpu::CpuBackend& backend, WeightFormat format, int64_t channel_count, int64_t depth, bool is_saturated)
      : format_(format),
        depth_(depth),
        row_count_(kExpertCount * channel_count),
        row_bytes_(get_value_bytes(format, depth)),
        group_count_(get_group_count(format, depth)),
        offsets_(get_cpu_offsets(format, channel_count, depth)),
        values_(row_count_ * row_bytes_, [&] { return draw_code(is_saturated); }),
        scales_(row_count_ * group_count_ * get_element_bytes(format.scale_dtype)),
        zero_points_(row_count_ * group_count_ * get_element_bytes(offsets_.zero_point_dtype)),
        packed_(kExpertCount * offsets_.byte_count),
        weight{packed_.data, Layout::Panels, channel_count, depth, 0, 1, format, kExpertCount, offsets_.byte_count} {
    for (int64_t i = 0; i < row_count_ * group_count_; ++i) {
      write(scales_.data, format.scale_dtype, i, draw_choice({0.5f, 1.f, -1.f}), {});
      write(zero_points_.data, offsets_.zero_point_dtype, i, draw_integer(0, 16), {0, get_integer_range(DType::I8)});
    }
    backend.run(PackingProblem{true, weight, 0, channel_count, values_.data, scales_.data, zero_points_.data});
  }

  double get_element(int64_t row, int64_t k) const {
    const int64_t group = row * group_count_ + (format_.group_size == 0 ? 0 : k / format_.group_size);
    const double scale = read(scales_.data, format_.scale_dtype, group),
                 zero_point = read(zero_points_.data, offsets_.zero_point_dtype, group);
    if (format_.value_type != ValueType::Int4)
      return scale * (read(values_.data, get_value_dtype(format_), row * depth_ + k) - zero_point);
    const int nibble = values_[row * row_bytes_ + k / 2] >> (k % 2 * 4) & 15;
    if (format_.zero_point_type == ZeroPointType::Offset) return scale * nibble + zero_point;
    return scale * (nibble - (format_.zero_point_type == ZeroPointType::None ? 8 : zero_point));
  }

  Layer make_layer(float* out) const {
    Layer layer{.weight = weight, .out = {out, DType::F32, weight.channel_count}};
    if (format_.group_size != 0) return layer;
    layer.scale = {weight.data + offsets_.scales, DType::F32, 1};
    if (format_.zero_point_type != ZeroPointType::None)
      layer.zero_point = {weight.data + offsets_.zero_points, DType::I8, 1};
    return layer;
  }

 private:
  // 0x7f is the largest int8, and NaN in fp8.
  int64_t draw_code(bool is_saturated) const {
    if (format_.value_type == ValueType::Fp8E4M3) return draw_integer(0, 126) + draw_choice({0, 128});
    return !is_saturated ? draw_integer(0, 255) : format_.value_type == ValueType::Int4 ? 0xff : 0x7f;
  }

  const WeightFormat format_;
  const int64_t depth_, row_count_, row_bytes_, group_count_;
  const PackedOffsets offsets_;
  const Guarded<uint8_t> values_, scales_, zero_points_;
  const Guarded<int8_t> packed_;

 public:
  const Weight weight;
};

WeightFormat draw_format(const Encoding& encoding) {
  if (!encoding.is_grouped) return {encoding.value_type, 0, encoding.zero_point_type};
  return {encoding.value_type, draw_choice({32, 64, 128}), encoding.zero_point_type,
          draw_choice({DType::F32, DType::BF16, DType::F16})};
}

// Each block of activations holds +-127, so its scale is 1. Weight-only inputs also have a fraction for the second
// term.
void check_linear(const cpu::Kernel& kernel, WeightFormat format, int64_t row_count, int64_t depth,
                  int64_t channel_count, bool is_saturated) {
  cpu::CpuBackend backend(kernel, make_threads(draw_integer(1, 4)));
  const RandomWeight w(backend, format, channel_count, depth, is_saturated);
  const bool weight_only = format.value_type == ValueType::Fp8E4M3 || draw_integer(0, 3) == 0,
             has_experts = draw_integer(0, 3) == 0;
  const Guarded<float> x(row_count * depth, [&] { return draw_integer(-126, 126) + weight_only * 0.25f; }),
      out(row_count * channel_count);
  for (int64_t i = 0; i < row_count * depth; ++i) {
    if (is_saturated || i % depth % 32 == 0) x[i] = i / depth % 2 ? 127 : -127;
  }
  const Guarded<int32_t> experts(row_count, [&] { return has_experts ? draw_integer(0, kExpertCount) : 0; });
  const Layer layer = w.make_layer(out.data);
  const Activations in{.x = {x.data, DType::F32, depth},
                       .row_count = row_count,
                       .depth = depth,
                       .dynamic = true,
                       .weight_only = weight_only,
                       .block_size = get_activation_block_size(format, draw_integer(0, 3) != 0)};
  backend.run(LinearProblem{in, &layer, 1, false, {{has_experts ? experts.data : nullptr}, row_count}});

  std::vector<double> dequantized(kExpertCount * channel_count * depth);
  for (size_t i = 0; i < dequantized.size(); ++i) dequantized[i] = w.get_element(i / depth, i % depth);
  const bool is_exact = format.value_type == ValueType::Int4 && !weight_only;
  for (int64_t m = 0; m < row_count; ++m) {
    for (int64_t n = 0; n < channel_count; ++n) {
      double expected = 0, magnitude_sum = 0;
      for (int64_t k = 0; k < depth && experts[m] < kExpertCount; ++k) {
        const double term = x[m * depth + k] * dequantized[(experts[m] * channel_count + n) * depth + k];
        expected += term;
        magnitude_sum += std::abs(term);
      }
      EXPECT(std::abs(out[m * channel_count + n] - expected) <= (is_exact ? 0 : 1e-6 * magnitude_sum), "value type ",
             int(format.value_type), ", ", row_count, " x ", depth, " x ", channel_count, " at ", m, ", ", n);
    }
  }
}

TEST(every_format_matches_float64) {
  for (const Encoding& encoding : kEncodings) {
    for (int64_t row_count : {1, 2, 3, 4, 5, 6, 7, 8, 19})
      check_linear(kernel, draw_format(encoding), row_count, draw_choice({1, 33, 64, 200}),
                   draw_choice({1, 16, 40, 70}), false);
    check_linear(kernel, draw_format(encoding), 100, 70, 17, false);
    for (int64_t row_count : {1, 5}) {
      check_linear(kernel, draw_format(encoding), row_count, 1100, 20, false);
      check_linear(kernel, draw_format(encoding), row_count, 192, 16, true);
    }
  }
}

TEST(embedding_dequantizes_rows) {
  for (const Encoding& encoding : kEncodings) {
    constexpr int64_t kIndexCount = 9, kChannelCount = 21;
    const int64_t depth = draw_choice({1, 64, 131});
    cpu::CpuBackend backend(kernel, make_threads(2));
    const RandomWeight w(backend, draw_format(encoding), kChannelCount, depth, false);
    const Guarded<int32_t> indices(kIndexCount, [] { return draw_integer(0, kExpertCount * kChannelCount - 1); });
    const Guarded<float> out(kIndexCount * depth);
    backend.run(EmbeddingProblem{.weight = w.weight,
                                 .indices = {indices.data},
                                 .index_count = kIndexCount,
                                 .out = {out.data, DType::F32, depth}});
    for (int64_t i = 0; i < kIndexCount * depth; ++i)
      EXPECT(out[i] == w.get_element(indices[i / depth], i % depth), "value type ", int(encoding.value_type), " at ",
             i);
  }
}

}  // namespace
}  // namespace qlx::testing
