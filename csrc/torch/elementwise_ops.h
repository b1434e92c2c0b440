// The conversions and elementwise operators, each of which is one ElementwiseProblem.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

Tensor quantize(Call& call, const Tensor& x, ScalarType dtype, std::optional<double> scale_number,
                std::optional<int64_t> zero_point_number, const OptionalTensor& scale, const OptionalTensor& zero_point,
                std::optional<int64_t> axis, std::optional<int64_t> quant_min, std::optional<int64_t> quant_max);

Tensor dequantize(Call& call, const Tensor& q, ScalarType dtype, std::optional<double> scale_number,
                  std::optional<int64_t> zero_point_number, const OptionalTensor& scale,
                  const OptionalTensor& zero_point, std::optional<int64_t> axis);

void reorder(Call& call, const Tensor& src, const Tensor& out, std::optional<double> src_scale_number,
             std::optional<int64_t> src_zero_point_number, std::optional<double> dst_scale_number,
             std::optional<int64_t> dst_zero_point_number, double sum_scale, const OptionalTensor& src_scale,
             const OptionalTensor& src_zero_point, const OptionalTensor& dst_scale,
             const OptionalTensor& dst_zero_point, std::optional<int64_t> axis);

Tensor eltwise(Call& call, const Tensor& x, const std::string& name, std::optional<double> alpha,
               std::optional<double> beta, double scale);

Tensor eltwise_backward(Call& call, const Tensor& gradient, const Tensor& saved, const std::string& name,
                        std::optional<double> alpha, std::optional<double> beta, double scale);

Tensor quantized_eltwise(Call& call, const Tensor& x, const std::string& name, std::optional<double> alpha,
                         std::optional<double> beta, double scale, std::optional<double> x_scale_number,
                         std::optional<int64_t> x_zero_point_number, std::optional<double> out_scale_number,
                         std::optional<int64_t> out_zero_point_number, const OptionalTensor& x_scale,
                         const OptionalTensor& x_zero_point, const OptionalTensor& out_scale,
                         const OptionalTensor& out_zero_point);

Tensor stochastic_round(Call& call, const Tensor& x, ScalarType dtype, int64_t seed);

}  // namespace qlx::ops
