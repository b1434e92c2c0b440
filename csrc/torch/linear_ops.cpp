#include "torch/linear_ops.h"

#include "core/function_names.h"
#include "torch/linear_problem.h"

namespace qlx::ops {

Tensor linear(Call& call, const Tensor& x, const Tensor& packed, const OptionalTensor& w_scale,
              const OptionalTensor& bias, bool rotate, const OptionalTensor& other,
              const std::optional<std::string>& post_op, std::optional<double> alpha, std::optional<double> beta,
              std::optional<ScalarType> out_dtype, std::optional<double> x_scale_number,
              std::optional<int64_t> x_zero_point_number, double out_scale, int64_t out_zero_point, double other_scale,
              int64_t other_zero_point, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const OptionalTensor& w_zero_point, std::optional<double> w_scale_number,
              std::optional<int64_t> w_zero_point_number, std::optional<ScalarType> x_dtype) {
  return run_linear(
      call,
      {"x",
       x,
       {"x_scale", x_scale, x_scale_number},
       {"x_zero_point", x_zero_point, x_zero_point_number},
       rotate,
       x_dtype},
      {"packed",
       packed,
       {"w_scale", w_scale, w_scale_number},
       bias,
       {"w_zero_point", w_zero_point, w_zero_point_number}},
      {other, other_scale, 1, {"other_zero_point", kNoTensor, other_zero_point}},
      parse_function("post_op", post_op.value_or(""), alpha, beta),
      {"out_dtype", out_dtype, {"out_scale", kNoTensor, out_scale}, {"out_zero_point", kNoTensor, out_zero_point}});
}

std::vector<Tensor> fused_linear(Call& call, const Tensor& x, const std::vector<Tensor>& packed,
                                 const std::vector<Tensor>& w_scale, const std::vector<OptionalTensor>& bias,
                                 bool rotate, const std::optional<std::string>& post_op, std::optional<double> alpha,
                                 std::optional<double> beta, bool gated, const std::optional<std::string>& norm,
                                 const OptionalTensor& norm_weight, const OptionalTensor& norm_bias, double epsilon,
                                 bool keep_norm, std::optional<double> x_scale, std::optional<int64_t> x_zero_point,
                                 std::optional<ScalarType> x_dtype) {
  call.require("x", x, kFloats);
  const size_t count = packed.size();
  QLX_REQUIRE(count > 0 && w_scale.size() == count && bias.size() == count, "packed, w_scale and bias have ", count,
              ", ", w_scale.size(), " and ", bias.size(), " entries; accepted: the same number, at least 1");
  Activations in = read_input(
      call, {"x", x, {"x_scale", kNoTensor, x_scale}, {"x_zero_point", kNoTensor, x_zero_point}, rotate, x_dtype});
  in.norm = read_norm(call, {norm, norm_weight, norm_bias, epsilon, keep_norm}, in.depth);

  std::vector<Layer> layers;
  layers.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    layers.push_back(read_layer(call, {"packed", packed[i], {"w_scale", w_scale[i], {}}, bias[i]}, in.depth));
  }
  layers[0].post_op = parse_function("post_op", post_op.value_or(""), alpha, beta);
  std::vector<Tensor> outputs = allocate_fused_outputs(call, x, gated, keep_norm, layers, in.norm);
  call.run(LinearProblem{in, layers.data(), static_cast<int64_t>(count), gated}, in.row_count > 0);
  return outputs;
}

std::tuple<Tensor, Tensor> quantize_rows(Call& call, const Tensor& x, bool rotate) {
  call.require("x", x, kFloats);
  const Activations in = read_input(call, {.name = "x", .x = x, .rotate = rotate});
  Tensor values = call.empty(x.sizes(), DType::I8), scales = call.empty(get_leading_dims(x.sizes()), DType::F32);
  call.run(RowQuantizationProblem{in, get_output_matrix(values), static_cast<float*>(scales.output_data())},
           in.row_count > 0);
  return {std::move(values), std::move(scales)};
}

}  // namespace qlx::ops
