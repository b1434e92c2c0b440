#include "torch/packing_ops.h"

namespace qlx::ops {
namespace {

// Keeps every byte count within 64 bits.
constexpr int64_t kMaxChannelCount = int64_t{1} << 40;

// A weight without data.
Weight describe_weight(int64_t code, int64_t channel_count, int64_t depth) {
  const auto [layout, format] = parse_format_code(code);
  const bool has_wide_sums = is_per_channel_int8(format) && format.zero_point_type != ZeroPointType::None;
  const int64_t max_depth = has_wide_sums ? kMaxDepthWithWeightZeroPoints : kMaxDepth;
  QLX_REQUIRE(depth >= 0 && depth <= max_depth, "in_features is ", depth, "; accepted",
              has_wide_sums ? " with per-channel zero points" : "", ": 0 to ", max_depth);
  QLX_REQUIRE(channel_count >= 0 && channel_count <= kMaxChannelCount, "out_features is ", channel_count,
              "; accepted: 0 to ", kMaxChannelCount);
  const PackedOffsets offsets = get_packed_offsets(layout, format, channel_count, depth);
  return {nullptr, layout, channel_count, depth, offsets.stride, 1, format, 1, offsets.byte_count};
}

void require_own_layout(const Call& call, const char* name, const Weight& weight) {
  if (call.device.type != aoti_torch_device_type_meta())
    require_layout(call, name, weight.layout,
                   "unpack it on its original device, then pack it with this device's format");
}

// [expert_count, row_count, columns], where the first and the last may be absent.
Dims make_portable_shape(const Weight& weight, bool is_stacked, int64_t row_count, std::optional<int64_t> columns) {
  Dims shape;
  if (is_stacked) shape.push_back(weight.expert_count);
  shape.push_back(row_count);
  if (columns) shape.push_back(*columns);
  return shape;
}

Dims make_scale_shape(const Weight& weight, bool is_stacked, int64_t row_count) {
  const int64_t group_count = get_group_count(weight.format, weight.depth);
  return make_portable_shape(weight, is_stacked, row_count,
                             weight.format.group_size == 0 ? std::nullopt : std::optional(group_count));
}

}  // namespace

Weight read_packed_weight(Call& call, const PackedArguments& arguments, Stacking stacking) {
  const Tensor& packed = arguments.packed;
  call.require("packed", packed, {DType::U8});
  Weight weight = describe_weight(arguments.format, arguments.out_features, arguments.in_features);
  require_own_layout(call, "packed", weight);
  const Sizes sizes = packed.sizes();
  const bool has_rank =
      (sizes.size() == 1 && stacking != Stacking::Stacked) || (sizes.size() == 2 && stacking != Stacking::Single);
  QLX_REQUIRE(has_rank && sizes.back() == weight.expert_stride, "packed has shape ", ShapeFormatter{sizes},
              "; accepted for format ", arguments.format, ", out_features ", weight.channel_count, " and in_features ",
              weight.depth, ": [",
              stacking == Stacking::Single    ? ""
              : stacking == Stacking::Stacked ? "E, "
                                              : "optional E, ",
              weight.expert_stride, "]");
  weight.expert_count = sizes.size() == 2 ? sizes[0] : 1;
  const void* data = call.contiguous(packed).input_data();
  const uintptr_t alignment = weight.layout == Layout::PaddedRows ? kPackedAlignment : alignof(float);
  if (call.backend && reinterpret_cast<uintptr_t>(data) % alignment != 0)
    data = call.retain(packed.contiguous_copy()).input_data();
  weight.data = static_cast<const int8_t*>(data);
  return weight;
}

std::tuple<int64_t, int64_t, int64_t> get_packed_weight_offsets(int64_t format, int64_t out_features,
                                                                int64_t in_features) {
  const PackedOffsets offsets = get_packed_offsets(describe_weight(format, out_features, in_features));
  return {offsets.scales, offsets.zero_points, offsets.byte_count};
}

int64_t get_packed_weight_bytes(int64_t format, int64_t out_features, int64_t in_features) {
  return describe_weight(format, out_features, in_features).expert_stride;
}

Tensor pack_weight(Call& call, const Tensor& values, const Tensor& scales, const OptionalTensor& zero_points,
                   int64_t format, int64_t in_features) {
  call.require("values", values, {get_value_dtype(parse_format_code(format).format)});
  const Sizes sizes = values.sizes();
  const bool is_stacked = sizes.size() == 3;
  QLX_REQUIRE(sizes.size() == 2 || is_stacked, "values has shape ", ShapeFormatter{sizes},
              "; accepted: 2 or 3 dimensions");
  Weight weight = describe_weight(format, sizes[is_stacked], in_features);
  require_own_layout(call, "format", weight);
  weight.expert_count = is_stacked ? sizes[0] : 1;
  PackingProblem problem{.to_packed = true, .row_count = weight.channel_count};
  const Dims scale_shape = make_scale_shape(weight, is_stacked, weight.channel_count);
  problem.values = call.read_contiguous(
      "values", values, {values.dtype()},
      make_portable_shape(weight, is_stacked, weight.channel_count, get_value_bytes(weight.format, in_features)));
  problem.scales = call.read_contiguous("scales", scales, {weight.format.scale_dtype}, scale_shape);
  if (weight.format.zero_point_type != ZeroPointType::None) {
    QLX_REQUIRE(zero_points, "zero_points is None; accepted for format ", format,
                ": a tensor with the shape of scales");
    problem.zero_points =
        call.read_contiguous("zero_points", zero_points, {get_zero_point_dtype(weight.format)}, scale_shape);
  } else {
    QLX_REQUIRE(!zero_points || zero_points.numel() == 0, "zero_points has shape ", ShapeFormatter{zero_points.sizes()},
                "; accepted for format ", format, ": None");
  }
  Tensor packed = call.empty(make_portable_shape(weight, is_stacked, weight.expert_stride, {}), DType::U8);
  weight.data = static_cast<const int8_t*>(packed.output_data());
  problem.weight = weight;
  call.run(problem, packed.numel() > 0);
  return packed;
}

std::tuple<Tensor, Tensor, Tensor> unpack_weight(Call& call, const Tensor& packed, int64_t format, int64_t out_features,
                                                 int64_t in_features, int64_t first_row, int64_t row_count) {
  const Weight weight = read_packed_weight(call, {packed, format, out_features, in_features}, Stacking::Either);
  QLX_REQUIRE(first_row >= 0 && row_count >= 0 && row_count <= out_features - first_row, "first_row is ", first_row,
              " and row_count is ", row_count, "; accepted: a range within the ", out_features, " rows of the weight");
  const bool is_stacked = packed.rank() == 2;
  const Dims scale_shape = make_scale_shape(weight, is_stacked, row_count);
  Tensor values =
      call.empty(make_portable_shape(weight, is_stacked, row_count, get_value_bytes(weight.format, in_features)),
                 get_value_dtype(weight.format));
  Tensor scales = call.empty(scale_shape, weight.format.scale_dtype);
  Tensor zero_points = weight.format.zero_point_type == ZeroPointType::None
                           ? call.empty(Dims{0}, DType::I8)
                           : call.empty(scale_shape, get_zero_point_dtype(weight.format));
  call.run(PackingProblem{false, weight, first_row, row_count, values.output_data(), scales.output_data(),
                          zero_points.output_data()},
           scales.numel() > 0);
  return {std::move(values), std::move(scales), std::move(zero_points)};
}

}  // namespace qlx::ops
