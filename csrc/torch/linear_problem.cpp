#include "torch/linear_problem.h"

#include <algorithm>

#include "torch/elementwise_builder.h"
#include "torch/prepack_ops.h"

namespace qlx::ops {
namespace {

bool is_vector(const Tensor& tensor, int64_t count) {
  return tensor.numel() == count && std::ranges::count_if(tensor.sizes(), [](int64_t size) { return size != 1; }) <= 1;
}

// One value, or one for each index of `index_shape`: a list of that length, or that shape with or without a trailing 1.
template <class Number>
StridedOperand read_parameter(Call& call, const TensorOrScalar<Number>& parameter, std::optional<double> host_value,
                              Sizes index_shape, const char* index_name) {
  if (host_value) return make_scalar_operand(static_cast<float>(*host_value));
  const Tensor& tensor = parameter.tensor;
  const Sizes sizes = tensor.sizes();
  const bool shape_matches = tensor.numel() == 1 || is_vector(tensor, multiply_sizes(index_shape)) ||
                             std::ranges::equal(sizes, index_shape) ||
                             (sizes.back() == 1 && std::ranges::equal(get_leading_dims(sizes), index_shape));
  QLX_REQUIRE(shape_matches, parameter.name, " has shape ", ShapeFormatter{sizes}, "; accepted: one value, or one per ",
              index_name, ", ", ShapeFormatter{index_shape});
  return call.read_values(tensor);
}

// A zero point that only uint8 can represent selects uint8.
DType select_quantized_dtype(const InputArguments& input) {
  if (input.quantized) return require_dtype("x_dtype", *input.quantized, kBytes);
  const ZeroPoint& zero_point = input.zero_point;
  const bool is_unsigned =
      zero_point.tensor ? zero_point.tensor.dtype() == DType::U8 : zero_point.number.value_or(0) > INT8_MAX;
  return is_unsigned ? DType::U8 : DType::I8;
}

// As in torch.add, `other` may have leading dimensions that the product lacks.
Dims broadcast_with_other(Dims shape, const OtherArguments& arguments) {
  const Sizes other = arguments.other.sizes();
  QLX_REQUIRE(!arguments.is_accumulator || std::ranges::equal(other, shape), "other has shape ", ShapeFormatter{other},
              "; accepted for 'sum': the output's, ", ShapeFormatter{shape});
  Dims result = shape;
  if (other.size() > shape.size()) result.insert(result.begin(), other.size() - shape.size(), 1);
  for (size_t d = 0, result_dim = result.size() - other.size(); d < other.size(); ++d, ++result_dim) {
    if (result[result_dim] == 1 && result_dim + 1 < result.size()) result[result_dim] = other[d];
    QLX_REQUIRE(other[d] == 1 || other[d] == result[result_dim], "other has shape ", ShapeFormatter{other},
                "; accepted: one that broadcasts with the output's, ", ShapeFormatter{shape});
  }
  return result;
}

// Repeats the rows, and their scales and zero points, until there is one for each row of the output.
void repeat_rows(Call& call, const InputArguments& input, Sizes rows, Activations& in) {
  const Sizes input_rows = get_leading_dims(input.x.sizes());
  Dims shape(rows.begin(), rows.end());
  for (auto [values, tensor] :
       {std::pair(&in.scale, &input.scale.tensor), std::pair(&in.zero_point, &input.zero_point.tensor)}) {
    if (values->stride == 0) continue;
    *values = call.read_values(call.retain(call.contiguous(*tensor).view(
        shape, *broadcast_strides(input_rows, get_contiguous_strides(input_rows), shape))));
  }
  shape.push_back(in.depth);
  in.x =
      call.read_rows(call.retain(input.x.view(shape, *broadcast_strides(input.x.sizes(), input.x.strides(), shape))));
  in.row_count = multiply_sizes(rows);
}

void read_other(Call& call, const OtherArguments& arguments, Sizes shape, DType out_dtype, Addend& addend) {
  const Tensor& other = arguments.other;
  const DType dtype =
      arguments.is_accumulator
          ? call.require("other", other, {out_dtype})
          : call.require("other", other, {DType::F32, DType::BF16, DType::F16, DType::I8, DType::U8, DType::E4M3});
  addend.scale = static_cast<float>(require_scale("other_scale", arguments.scale) *
                                    require_finite("binary_alpha", arguments.alpha));
  addend.zero_point =
      static_cast<float>(*call.read_host_value(arguments.zero_point, is_integer(dtype) ? dtype : DType::I32));
  const Dims strides = *broadcast_strides(other.sizes(), other.strides(), shape);
  const Strided rows{&addend.values, get_leading_dims(strides)};
  addend.values.data = other.input_data();
  addend.values.dtype = dtype;
  addend.rows = merge_dimensions(get_leading_dims(shape), {&rows, 1}, false);
  addend.column_stride = strides.back();
}

DType read_output(Call& call, const OutputArguments& output, DType x_dtype, Layer& layer) {
  const DType dtype =
      !output.dtype
          ? x_dtype
          : require_dtype(output.dtype_name, *output.dtype,
                          {DType::F32, DType::BF16, DType::F16, DType::I8, DType::U8, DType::E4M3, DType::E5M2});
  const double scale = *call.read_host_value(output.scale);
  const int64_t zero_point = output.zero_point.number.value_or(0);
  // An fp8 output needs a scale to fit its range.
  QLX_REQUIRE(scale == 1 || get_element_bytes(dtype) == 1, output.scale.name, " is ", scale, "; accepted for a ",
              ScalarType::of(dtype), " output: 1");
  QLX_REQUIRE(zero_point == 0 || is_integer(dtype), output.zero_point.name, " is ", zero_point, "; accepted for a ",
              ScalarType::of(dtype), " output: 0");
  layer.out_inverse_scale = static_cast<float>(1 / scale);
  layer.out_zero_point = static_cast<int32_t>(require_zero_point(output.zero_point.name, zero_point, dtype));
  return dtype;
}

// A tensor's values are checked only on the CPU, where reading them needs no synchronization.
void require_zero(Call& call, const ZeroPoint& zero_point) {
  double value = call.read_host_value(zero_point, DType::I32).value_or(0);
  if (zero_point.tensor && call.device.is_cpu()) {
    const StridedOperand values = call.read_values(zero_point.tensor);
    for (int64_t i = 0, count = zero_point.tensor.numel(); i < count && value == 0; ++i) value = read_value(values, i);
  }
  QLX_REQUIRE(value == 0, zero_point.name, " holds ", value, "; accepted with float8_e4m3fn operands: 0");
}

}  // namespace

Norm read_norm(Call& call, const NormArguments& arguments, int64_t depth) {
  const auto& [name, weight, bias, epsilon, keep] = arguments;
  QLX_REQUIRE(name || !(weight || bias || keep || epsilon != 0),
              "norm is None, but its weight, bias, epsilon or keep_norm is set");
  Norm norm;
  if (!name) return norm;
  QLX_REQUIRE(name == "layer" || name == "rms", "norm is '", *name, "'; accepted: 'layer', 'rms' and None");
  norm.kind = name == "layer" ? NormKind::Layer : NormKind::Rms;
  norm.epsilon = static_cast<float>(require_finite("epsilon", epsilon));
  if (weight) norm.weight = read_vector(call, "norm_weight", weight, depth, kFloats);
  if (bias) norm.bias = read_vector(call, "norm_bias", bias, depth, kFloats);
  return norm;
}

Activations read_input(Call& call, const InputArguments& input) {
  const DType dtype = call.require(input.name, input.x, kFloatsAndBytes);
  const Sizes sizes = input.x.sizes();
  QLX_REQUIRE(!sizes.empty(), input.name, " has shape []; accepted: [..., K]");
  Activations in;
  in.row_count = multiply_sizes(get_leading_dims(sizes));
  in.depth = sizes.back();
  in.rotate = input.rotate;
  in.dynamic = !input.scale.is_given();
  in.quantized = is_integer(dtype) ? dtype : select_quantized_dtype(input);
  if (is_integer(dtype)) {
    QLX_REQUIRE(!in.dynamic, "x_scale is missing; ", ScalarType::of(dtype), " activations need one");
    QLX_REQUIRE(!input.rotate, "rotate is set, but ", input.name,
                " is already quantized; accepted with it: float activations");
    if (input.quantized) require_dtype("x_dtype", *input.quantized, {dtype});
  }
  if (in.dynamic) {
    QLX_REQUIRE(!input.zero_point.is_given() && !input.quantized,
                input.zero_point.is_given() ? input.zero_point.name : "x_dtype", " is set, but ", input.scale.name,
                " is None; accepted without ", input.scale.name, ": None");
  } else {
    const std::optional<double> scale = call.read_host_value(input.scale);
    in.scale = read_parameter(call, input.scale, scale, get_leading_dims(sizes), "row");
    in.inverse_scale = static_cast<float>(1 / scale.value_or(1));
    in.zero_point = read_parameter(call, input.zero_point, call.read_host_value(input.zero_point, in.quantized),
                                   get_leading_dims(sizes), "row");
  }
  in.x = call.read_rows(input.x);
  return in;
}

StridedOperand read_vector(Call& call, const char* name, const Tensor& vector, int64_t count, DTypes accepted) {
  call.require(name, vector, accepted);
  QLX_REQUIRE(vector.rank() == 0 || (vector.numel() == count && vector.sizes().back() == count), name, " has shape ",
              ShapeFormatter{vector.sizes()}, "; accepted: [", count, "]");
  return call.read_values(vector);
}

Layer read_layer(Call& call, const WeightArguments& w, int64_t depth) {
  Layer layer;
  layer.weight = read_weight(call, w.name, w.weight, depth, w.accept_plain, w.dtype);
  const Sizes channels(&layer.weight.channel_count, 1);
  QLX_REQUIRE(w.scale.is_given(), "w_scale is missing; accepted: one value, or one per output channel");
  QLX_REQUIRE(!w.zero_point.is_given() || depth <= kMaxDepthWithWeightZeroPoints, "K is ", depth,
              "; accepted with a w_zero_point: at most ", kMaxDepthWithWeightZeroPoints,
              " (pass None for symmetric weights)");
  layer.scale = read_parameter(call, w.scale, call.read_host_value(w.scale), channels, "output channel");
  layer.zero_point =
      read_parameter(call, w.zero_point, call.read_host_value(w.zero_point, DType::I8), channels, "output channel");
  if (w.bias) layer.bias = read_vector(call, "bias", w.bias, channels[0], kScaleTypes);
  return layer;
}

Dims get_output_shape(const Tensor& x, int64_t channels) {
  const Sizes sizes = x.sizes();
  Dims shape(sizes.begin(), sizes.end());
  shape.back() = channels;
  return shape;
}

std::vector<Tensor> allocate_fused_outputs(Call& call, const Tensor& x, bool gated, bool keep_norm,
                                           std::span<Layer> layers, Norm& norm) {
  for (size_t i = 0; i < layers.size(); ++i)
    QLX_REQUIRE(layers[i].weight.channel_count > 0, "packed[", i, "] has no output channels; accepted: at least 1");
  QLX_REQUIRE(!gated || (layers.size() == 2 && layers[0].weight.channel_count == layers[1].weight.channel_count),
              "gated is set; accepted with it: two weights with equally many channels");
  const DType dtype = x.dtype();
  std::vector<Tensor> outputs;
  outputs.reserve(layers.size() + 1);
  for (Layer& layer : layers.subspan(gated))
    layer.out =
        get_output_matrix(outputs.emplace_back(call.empty(get_output_shape(x, layer.weight.channel_count), dtype)));
  if (keep_norm) norm.out = get_output_matrix(outputs.emplace_back(call.empty(x.sizes(), dtype)));
  return outputs;
}

Tensor run_linear(Call& call, const InputArguments& input, const WeightArguments& weight, const OtherArguments& other,
                  Function post_op, const OutputArguments& output) {
  Activations in = read_input(call, input);
  Layer layer = read_layer(call, weight, in.depth);
  layer.post_op = post_op;
  return run_layer(call, input, in, layer, other, output);
}

Tensor run_fp8_linear(Call& call, const InputArguments& input, const WeightArguments& weight,
                      const OtherArguments& other, Function post_op, const OutputArguments& output) {
  require_zero(call, input.zero_point);
  require_zero(call, weight.zero_point);
  const Tensor& x = call.retain(call.empty(input.x.sizes(), DType::F32));
  const InputArguments dequantized{input.name, x};
  Activations in = read_input(call, dequantized);
  in.weight_only = true;
  Layer layer = read_layer(
      call, {weight.name, weight.weight, weight.scale, weight.bias, {"w_zero_point", kNoTensor, {}}, true, DType::E4M3},
      in.depth);
  layer.post_op = post_op;
  ElementwiseBuilder dequantizer(call, input.x);
  dequantizer.set(dequantizer.problem.src_scale, input.scale, {});
  dequantizer.run(x);
  return run_layer(call, dequantized, in, layer, other,
                   {output.dtype_name, output.dtype.value_or(input.x.type()), output.scale, output.zero_point, true});
}

Tensor run_layer(Call& call, const InputArguments& input, Activations& in, Layer& layer, const OtherArguments& other,
                 const OutputArguments& output) {
  const DType dtype = read_output(call, output, in.x.dtype, layer);
  Dims shape = get_output_shape(input.x, layer.weight.channel_count);
  if (other.other) {
    shape = broadcast_with_other(std::move(shape), other);
    read_other(call, other, shape, dtype, layer.other);
    if (multiply_sizes(get_leading_dims(shape)) > in.row_count) repeat_rows(call, input, get_leading_dims(shape), in);
  } else {
    QLX_REQUIRE(other.scale == 1 && other.alpha == 1 && other.zero_point.number.value_or(0) == 0,
                "other is None, but other_scale is ", other.scale, ", ", other.zero_point.name, " is ",
                other.zero_point.number.value_or(0), " and binary_alpha is ", other.alpha,
                "; accepted without it: 1, 0 and 1");
  }
  const bool is_rounded_twice = output.rounds_through_half && dtype == DType::E4M3;
  Tensor out = call.empty(shape, is_rounded_twice ? DType::F16 : dtype);
  layer.out = get_output_matrix(out);
  call.run(LinearProblem{in, &layer, 1}, out.numel() > 0);
  if (!is_rounded_twice) return out;
  Tensor narrow = call.empty(shape, dtype);
  ElementwiseBuilder(call, call.retain(std::move(out))).run(narrow);
  return narrow;
}

}  // namespace qlx::ops
