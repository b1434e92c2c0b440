// The general layer, its fused form, and the row quantizer on its own.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

Tensor linear(Call& call, const Tensor& x, const Tensor& packed, const OptionalTensor& w_scale,
              const OptionalTensor& bias, bool rotate, const OptionalTensor& other,
              const std::optional<std::string>& post_op, std::optional<double> alpha, std::optional<double> beta,
              std::optional<ScalarType> out_dtype, std::optional<double> x_scale_number,
              std::optional<int64_t> x_zero_point_number, double out_scale, int64_t out_zero_point, double other_scale,
              int64_t other_zero_point, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const OptionalTensor& w_zero_point, std::optional<double> w_scale_number,
              std::optional<int64_t> w_zero_point_number, std::optional<ScalarType> x_dtype);

std::vector<Tensor> fused_linear(Call& call, const Tensor& x, const std::vector<Tensor>& packed,
                                 const std::vector<Tensor>& w_scale, const std::vector<OptionalTensor>& bias,
                                 bool rotate, const std::optional<std::string>& post_op, std::optional<double> alpha,
                                 std::optional<double> beta, bool gated, const std::optional<std::string>& norm,
                                 const OptionalTensor& norm_weight, const OptionalTensor& norm_bias, double epsilon,
                                 bool keep_norm, std::optional<double> x_scale, std::optional<int64_t> x_zero_point,
                                 std::optional<ScalarType> x_dtype);

std::tuple<Tensor, Tensor> quantize_rows(Call& call, const Tensor& x, bool rotate);

}  // namespace qlx::ops
