#include "torch/weight_ops.h"

#include <algorithm>

#include "core/function_names.h"
#include "torch/linear_problem.h"
#include "torch/packing_ops.h"

namespace qlx::ops {
namespace {

const float* read_optional_floats(Call& call, const char* name, const Tensor& tensor, Sizes shape) {
  return tensor ? static_cast<const float*>(call.read_contiguous(name, tensor, {DType::F32}, shape)) : nullptr;
}

Activations read_float_input(Call& call, const InputArguments& input, int64_t in_features) {
  call.require("x", input.x, kFloats);
  const Activations in = read_input(call, input);
  QLX_REQUIRE(in.depth == in_features, "x has shape ", ShapeFormatter{input.x.sizes()}, "; accepted: [..., ",
              in_features, "], as in_features is ", in_features);
  return in;
}

bool have_same_prologue(const LinearProblem& a, const LinearProblem& b) {
  const auto get_key = [](const LinearProblem& p) {
    return std::tuple(p.input.factors, p.input.remove_mean, p.input.block_size,
                      p.layers->weight.format.value_type == ValueType::Fp8E4M3);
  };
  return get_key(a) == get_key(b);
}

// `problems` has one layer each. Those with the same prologue run as one.
void run_merged(Call& call, std::vector<LinearProblem> problems) {
  std::vector<Layer> layers;
  layers.reserve(problems.size());
  for (bool is_first = true; !problems.empty(); is_first = false) {
    const LinearProblem first = problems.front();
    layers.clear();
    for (const LinearProblem& problem : problems) {
      if (have_same_prologue(problem, first)) layers.push_back(*problem.layers);
    }
    std::erase_if(problems, [&](const LinearProblem& problem) { return have_same_prologue(problem, first); });
    LinearProblem merged{first.input, layers.data(), static_cast<int64_t>(layers.size()), !layers[0].out.data};
    if (!is_first) merged.input.norm.out = {};
    call.run(merged, true);
  }
}

Indices read_indices(Call& call, const char* name, const Tensor& indices) {
  const DType dtype = call.require(name, indices, {DType::I32, DType::I64});
  const StridedOperand values = call.read_values(indices);
  return {values.data, dtype == DType::I64, values.stride};
}

}  // namespace

InputFlags parse_input_flags(int64_t flags) {
  QLX_REQUIRE(flags >= 0 && flags <= 3, "input_flags is ", flags,
              "; accepted: a sum of 1 (rotate) and 2 (float activations)");
  return {(flags & 1) != 0, (flags & 2) != 0};
}

Layer read_packed_layer(Call& call, const PackedArguments& arguments, Stacking stacking, const Tensor& bias,
                        const Tensor& row_sums) {
  Layer layer{.weight = read_packed_weight(call, arguments, stacking)};
  const Weight& weight = layer.weight;
  if (weight.format.group_size == 0 && weight.data) {
    const PackedOffsets offsets = get_packed_offsets(weight);
    layer.scale = {weight.data + offsets.scales, DType::F32, 1};
    if (weight.format.zero_point_type != ZeroPointType::None)
      layer.zero_point = {weight.data + offsets.zero_points, offsets.zero_point_dtype, 1};
  }
  const int64_t stack_shape[] = {weight.expert_count, weight.channel_count};
  const Sizes shape = Sizes(stack_shape).subspan(stacking == Stacking::Single);
  if (bias && stacking == Stacking::Single) {
    layer.bias = read_vector(call, "bias", bias, weight.channel_count, kScaleTypes);
  } else if (bias) {
    layer.bias = {call.read_contiguous("bias", bias, kScaleTypes, shape), bias.dtype(), 1};
  }
  layer.row_sums = read_optional_floats(call, "row_sums", row_sums, shape);
  return layer;
}

void set_prologue(Call& call, const Layer& layer, InputFlags flags, const Tensor& factors, Activations& in) {
  const WeightFormat& format = layer.weight.format;
  in.factors = read_optional_floats(call, "input_factors", factors, {&in.depth, 1});
  in.remove_mean = layer.row_sums != nullptr;
  in.weight_only = flags.weight_only || format.value_type == ValueType::Fp8E4M3;
  in.block_size = get_activation_block_size(format, flags.rotate);
}

Tensor weight_linear(Call& call, const Tensor& x, const Tensor& packed, int64_t format, int64_t out_features,
                     int64_t in_features, int64_t input_flags, const OptionalTensor& bias,
                     const OptionalTensor& row_sums, const OptionalTensor& input_factors,
                     std::optional<ScalarType> out_dtype, const OptionalTensor& other,
                     const std::optional<std::string>& post_op, std::optional<double> alpha, std::optional<double> beta,
                     const OptionalTensor& input_scale, const OptionalTensor& input_zero_point) {
  const InputFlags flags = parse_input_flags(input_flags);
  const InputArguments input{
      "x", x, {"input_scale", input_scale, {}}, {"input_zero_point", input_zero_point, {}}, flags.rotate};
  Activations in = read_float_input(call, input, in_features);
  Layer layer = read_packed_layer(call, {packed, format, out_features, in_features}, Stacking::Single, bias, row_sums);
  set_prologue(call, layer, flags, input_factors, in);
  QLX_REQUIRE(in.dynamic || (is_per_channel_int8(layer.weight.format) && !in.weight_only),
              "input_scale is set, format is ", format, " and input_flags is ", input_flags,
              "; accepted with input_scale: a per-channel int8 format, without float activations");
  if (out_dtype) require_dtype("out_dtype", *out_dtype, kFloats);
  if (other) call.require("other", other, kFloats);
  layer.post_op = parse_function("post_op", post_op.value_or(""), alpha, beta);
  return run_layer(call, input, in, layer, {other}, {"out_dtype", out_dtype});
}

std::vector<Tensor> fused_weight_linear(Call& call, const Tensor& x, const std::vector<Tensor>& packed,
                                        const Dims& format, const Dims& out_features, int64_t in_features,
                                        int64_t input_flags, const std::vector<OptionalTensor>& bias,
                                        const std::vector<OptionalTensor>& row_sums,
                                        const std::vector<OptionalTensor>& input_factors,
                                        const std::optional<std::string>& post_op, std::optional<double> alpha,
                                        std::optional<double> beta, bool gated, const std::optional<std::string>& norm,
                                        const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                                        double epsilon, bool keep_norm) {
  const InputFlags flags = parse_input_flags(input_flags);
  Activations in = read_float_input(call, {.name = "x", .x = x, .rotate = flags.rotate}, in_features);
  const size_t count = packed.size();
  QLX_REQUIRE(count > 0 && format.size() == count && out_features.size() == count && bias.size() == count &&
                  row_sums.size() == count && input_factors.size() == count,
              "packed, format, out_features, bias, row_sums and input_factors have ", count, ", ", format.size(), ", ",
              out_features.size(), ", ", bias.size(), ", ", row_sums.size(), " and ", input_factors.size(),
              " entries; accepted: the same number, at least 1");
  in.norm = read_norm(call, {norm, norm_weight, norm_bias, epsilon, keep_norm}, in.depth);
  std::vector<Layer> layers;
  layers.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    layers.push_back(read_packed_layer(call, {packed[i], format[i], out_features[i], in_features}, Stacking::Single,
                                       bias[i], row_sums[i]));
  }
  layers[0].post_op = parse_function("post_op", post_op.value_or(""), alpha, beta);
  std::vector<Tensor> outputs = allocate_fused_outputs(call, x, gated, keep_norm, layers, in.norm);

  std::vector<LinearProblem> problems;
  problems.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    set_prologue(call, layers[i], flags, input_factors[i], in);
    problems.push_back({in, &layers[i], 1});
  }
  if (!call.backend || in.row_count == 0) return outputs;
  if (gated && !have_same_prologue(problems[0], problems[1])) {
    layers[0].out = get_output_matrix(call.retain(call.empty(outputs[0].sizes(), DType::F32)));
    layers[1].gate = static_cast<const float*>(layers[0].out.data);
  }
  run_merged(call, std::move(problems));
  return outputs;
}

Tensor expert_linear(Call& call, const Tensor& x, const Tensor& expert_indices, const Tensor& packed, int64_t format,
                     int64_t out_features, int64_t in_features, int64_t input_flags, const OptionalTensor& bias,
                     const OptionalTensor& row_sums, const OptionalTensor& input_factors) {
  const InputFlags flags = parse_input_flags(input_flags);
  Activations in = read_float_input(call, {.name = "x", .x = x, .rotate = flags.rotate}, in_features);
  const Indices indices = read_indices(call, "expert_indices", expert_indices);
  const Sizes slots = expert_indices.sizes(), rows = get_leading_dims(x.sizes());
  QLX_REQUIRE(slots.size() == 2 && (std::ranges::equal(rows, slots) || std::ranges::equal(rows, slots.first(1))),
              "x has shape ", ShapeFormatter{x.sizes()}, " and expert_indices has shape ", ShapeFormatter{slots},
              "; accepted: [T, K] or [T, S, K], and [T, S]");
  Layer layer = read_packed_layer(call, {packed, format, out_features, in_features}, Stacking::Stacked, bias, row_sums);
  QLX_REQUIRE(layer.weight.expert_count > 0, "packed has shape ", ShapeFormatter{packed.sizes()},
              "; accepted: at least one expert");
  set_prologue(call, layer, flags, input_factors, in);
  Tensor out = call.empty(Dims{slots[0], slots[1], out_features}, in.x.dtype);
  layer.out = get_output_matrix(out);
  call.run(LinearProblem{in, &layer, 1, false, {indices, multiply_sizes(slots), rows.size() == 1 ? slots[1] : 1}},
           out.numel() > 0);
  return out;
}

Tensor embedding(Call& call, const Tensor& indices, const Tensor& packed, int64_t format, int64_t out_features,
                 int64_t in_features, int64_t input_flags, ScalarType dtype, const OptionalTensor& row_sums,
                 const OptionalTensor& input_factors) {
  EmbeddingProblem problem{.indices = read_indices(call, "indices", indices),
                           .index_count = indices.numel(),
                           .rotate = parse_input_flags(input_flags).rotate};
  problem.weight = read_packed_weight(call, {packed, format, out_features, in_features}, Stacking::Either);
  const int64_t stack_shape[] = {problem.weight.expert_count, out_features};
  problem.row_sums = read_optional_floats(call, "row_sums", row_sums, Sizes(stack_shape).last(packed.rank()));
  problem.factors = read_optional_floats(call, "input_factors", input_factors, {&in_features, 1});
  Dims shape(indices.sizes().begin(), indices.sizes().end());
  shape.push_back(in_features);
  Tensor out = call.empty(shape, require_dtype("dtype", dtype, kFloats));
  problem.out = get_output_matrix(out);
  call.run(problem, out.numel() > 0);
  return out;
}

}  // namespace qlx::ops
