#include "torch/elementwise_ops.h"

#include <algorithm>

#include "core/function_names.h"
#include "torch/elementwise_builder.h"

namespace qlx::ops {
namespace {

constexpr DTypes kQuantized{DType::I8, DType::U8, DType::I32};
constexpr DTypes kReorderable{DType::F32, DType::BF16, DType::F16,  DType::I8,
                              DType::U8,  DType::I32,  DType::E4M3, DType::E5M2};

bool is_double_per_axis(const Tensor& scale, std::optional<int64_t> axis) {
  return axis && scale && scale.dtype() == DType::F64;
}

void require_same_shape(const char* name, const Tensor& tensor, const Tensor& reference) {
  QLX_REQUIRE(std::ranges::equal(tensor.sizes(), reference.sizes()), name, " has shape ",
              ShapeFormatter{tensor.sizes()}, "; accepted: ", ShapeFormatter{reference.sizes()},
              ", like the first argument");
}

std::pair<const char*, const char*> get_byte_range(const Tensor& tensor) {
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.rank(); ++d) last += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  const auto* start = static_cast<const char*>(tensor.input_data());
  return {start, start + (last + 1) * get_element_bytes(tensor.dtype())};
}

// An input that shares memory with `out` is read from a copy.
const Tensor& copy_if_overlapping(Call& call, const Tensor& input, const Tensor& out) {
  if (!input || !call.backend || input.numel() == 0 || out.numel() == 0) return input;
  const auto [begin, end] = get_byte_range(input);
  const auto [out_begin, out_end] = get_byte_range(out);
  return begin < out_end && out_begin < end ? call.retain(input.contiguous_copy()) : input;
}

void set_reorder_zero_point(ElementwiseBuilder& builder, Parameter& parameter, const ZeroPoint& zero_point,
                            DType dtype) {
  if (is_byte_integer(dtype)) return builder.set(parameter, zero_point, dtype, {});
  QLX_REQUIRE(!zero_point.tensor && zero_point.number.value_or(0) == 0, zero_point.name, " is set on a ",
              ScalarType::of(dtype), " side; accepted: 0, unless that side is int8 or uint8");
}

void set_function(ElementwiseProblem& problem, const std::string& name, std::optional<double> alpha,
                  std::optional<double> beta, double scale) {
  problem.function = parse_function("name", name, alpha, beta);
  problem.function_scale = static_cast<float>(require_finite("scale", scale));
  QLX_REQUIRE(problem.function_scale != 0 || !problem.function.gradient_from_output, "scale is 0, which leaves '", name,
              "' no output to take a gradient from");
}

// A bound after the forward pass's scaling and rounding, divided by the scale again.
float round_trip_bound(float bound, float scale, DType dtype) {
  float stored = bound * scale;
  visit_narrow_float(dtype, [&](auto codec) { stored = codec.template decode<float>(codec.encode(stored, {})); });
  return stored * static_cast<float>(1.0 / scale);
}

}  // namespace

Tensor quantize(Call& call, const Tensor& x, ScalarType dtype, std::optional<double> scale_number,
                std::optional<int64_t> zero_point_number, const OptionalTensor& scale, const OptionalTensor& zero_point,
                std::optional<int64_t> axis, std::optional<int64_t> quant_min, std::optional<int64_t> quant_max) {
  call.require("x", x, kFloats);
  const DType quantized = require_dtype("the result", dtype, kQuantized);
  const IntegerRange range{static_cast<int32_t>(require_zero_point(
                               "quant_min", quant_min.value_or(get_integer_range(quantized).low), quantized)),
                           static_cast<int32_t>(require_zero_point(
                               "quant_max", quant_max.value_or(get_integer_range(quantized).high), quantized))};
  QLX_REQUIRE(range.low <= range.high, "quant_min is ", range.low, "; accepted: at most quant_max, ", range.high);
  ElementwiseBuilder builder(call, x);
  builder.set(builder.problem.dst_scale, {"scale", scale, scale_number}, {axis});
  builder.set(builder.problem.dst_zero_point, {"zero_point", zero_point, zero_point_number}, quantized, {axis});
  if (is_double_per_axis(scale, axis)) builder.problem.precision = Precision::Double;
  Tensor out = x.empty_like(dtype);
  builder.run(out, range);
  return out;
}

Tensor dequantize(Call& call, const Tensor& q, ScalarType dtype, std::optional<double> scale_number,
                  std::optional<int64_t> zero_point_number, const OptionalTensor& scale,
                  const OptionalTensor& zero_point, std::optional<int64_t> axis) {
  const DType quantized = call.require("q", q, kQuantized);
  require_dtype("the result", dtype, kFloats);
  ElementwiseBuilder builder(call, q);
  builder.set(builder.problem.src_scale, {"scale", scale, scale_number}, {axis});
  builder.set(builder.problem.src_zero_point, {"zero_point", zero_point, zero_point_number}, quantized, {axis});
  if (axis && quantized == DType::I32) builder.problem.precision = Precision::ExactDifference;
  if (is_double_per_axis(scale, axis)) builder.problem.precision = Precision::Double;
  Tensor out = q.empty_like(dtype);
  builder.run(out);
  return out;
}

void reorder(Call& call, const Tensor& src, const Tensor& out, std::optional<double> src_scale_number,
             std::optional<int64_t> src_zero_point_number, std::optional<double> dst_scale_number,
             std::optional<int64_t> dst_zero_point_number, double sum_scale, const OptionalTensor& src_scale,
             const OptionalTensor& src_zero_point, const OptionalTensor& dst_scale,
             const OptionalTensor& dst_zero_point, std::optional<int64_t> axis) {
  const DType from = call.require("src", src, kReorderable), to = call.require("out", out, kReorderable);
  require_same_shape("out", out, src);
  QLX_REQUIRE(out.is_contiguous() || !may_overlap_itself(out.rank(), out.sizes().data(), out.strides().data()),
              "out has strides ", ShapeFormatter{out.strides()},
              ", so its elements may share memory; accepted: strides without overlap");
  const auto input = [&](const Tensor& tensor) -> const Tensor& { return copy_if_overlapping(call, tensor, out); };
  ElementwiseBuilder builder(call, input(src));
  builder.set(builder.problem.src_scale, {"src_scale", input(src_scale), src_scale_number}, {axis, true});
  builder.set(builder.problem.dst_scale, {"dst_scale", input(dst_scale), dst_scale_number}, {axis, true});
  set_reorder_zero_point(builder, builder.problem.src_zero_point,
                         {"src_zero_point", input(src_zero_point), src_zero_point_number}, from);
  set_reorder_zero_point(builder, builder.problem.dst_zero_point,
                         {"dst_zero_point", input(dst_zero_point), dst_zero_point_number}, to);
  builder.problem.sum_scale = static_cast<float>(require_finite("sum_scale", sum_scale));
  builder.problem.round_last = true;
  builder.run(out);
}

Tensor eltwise(Call& call, const Tensor& x, const std::string& name, std::optional<double> alpha,
               std::optional<double> beta, double scale) {
  call.require("x", x, kFloats);
  ElementwiseBuilder builder(call, x);
  set_function(builder.problem, name, alpha, beta, scale);
  Tensor out = x.empty_like(x.type());
  builder.run(out);
  return out;
}

Tensor eltwise_backward(Call& call, const Tensor& gradient, const Tensor& saved, const std::string& name,
                        std::optional<double> alpha, std::optional<double> beta, double scale) {
  const DType dtype = call.require("gradient", gradient, kFloats);
  call.require("saved", saved, {dtype});
  require_same_shape("saved", saved, gradient);
  ElementwiseBuilder builder(call, saved);
  ElementwiseProblem& p = builder.problem;
  builder.add(p.gradient, gradient);
  set_function(p, name, alpha, beta, scale);
  if (p.function.gradient_from_output) p.src_scale.number = 1.0 / p.function_scale;
  if (p.function.gradient_from_output && p.function.kind == FunctionKind::ClipV2) {
    p.function.alpha = round_trip_bound(p.function.alpha, p.function_scale, dtype);
    p.function.beta = round_trip_bound(p.function.beta, p.function_scale, dtype);
  }
  Tensor out = saved.empty_like(saved.type());
  builder.run(out);
  return out;
}

Tensor quantized_eltwise(Call& call, const Tensor& x, const std::string& name, std::optional<double> alpha,
                         std::optional<double> beta, double scale, std::optional<double> x_scale_number,
                         std::optional<int64_t> x_zero_point_number, std::optional<double> out_scale_number,
                         std::optional<int64_t> out_zero_point_number, const OptionalTensor& x_scale,
                         const OptionalTensor& x_zero_point, const OptionalTensor& out_scale,
                         const OptionalTensor& out_zero_point) {
  const DType dtype = call.require("x", x, kBytes);
  ElementwiseBuilder builder(call, x);
  set_function(builder.problem, name, alpha, beta, scale);
  builder.set(builder.problem.src_scale, {"x_scale", x_scale, x_scale_number}, {});
  builder.set(builder.problem.src_zero_point, {"x_zero_point", x_zero_point, x_zero_point_number}, dtype, {});
  builder.set(builder.problem.dst_scale, {"out_scale", out_scale, out_scale_number}, {});
  builder.set(builder.problem.dst_zero_point, {"out_zero_point", out_zero_point, out_zero_point_number}, dtype, {});
  Tensor out = x.empty_like(x.type());
  builder.run(out);
  return out;
}

Tensor stochastic_round(Call& call, const Tensor& x, ScalarType dtype, int64_t seed) {
  call.require("x", x, kFloats);
  ElementwiseBuilder builder(call, x);
  builder.problem.stochastic = true;
  builder.problem.seed = static_cast<uint64_t>(seed);
  Tensor out =
      call.empty(x.sizes(), require_dtype("the result", dtype, {DType::BF16, DType::F16, DType::E4M3, DType::E5M2}));
  builder.run(out);
  return out;
}

}  // namespace qlx::ops
