// The operators that compute with a packed weight of any format.
#pragma once

#include "torch/packing_ops.h"

namespace qlx::ops {

struct InputFlags {
  bool rotate, weight_only;
};

InputFlags parse_input_flags(int64_t flags);
// A stack's bias and row_sums are [E, N].
Layer read_packed_layer(Call& call, const PackedArguments& arguments, Stacking stacking, const Tensor& bias,
                        const Tensor& row_sums);
// Sets the part of the prologue that depends on the layer.
void set_prologue(Call& call, const Layer& layer, InputFlags flags, const Tensor& factors, Activations& in);

Tensor weight_linear(Call& call, const Tensor& x, const Tensor& packed, int64_t format, int64_t out_features,
                     int64_t in_features, int64_t input_flags, const OptionalTensor& bias,
                     const OptionalTensor& row_sums, const OptionalTensor& input_factors,
                     std::optional<ScalarType> out_dtype, const OptionalTensor& other,
                     const std::optional<std::string>& post_op, std::optional<double> alpha, std::optional<double> beta,
                     const OptionalTensor& input_scale, const OptionalTensor& input_zero_point);

std::vector<Tensor> fused_weight_linear(Call& call, const Tensor& x, const std::vector<Tensor>& packed,
                                        const Dims& format, const Dims& out_features, int64_t in_features,
                                        int64_t input_flags, const std::vector<OptionalTensor>& bias,
                                        const std::vector<OptionalTensor>& row_sums,
                                        const std::vector<OptionalTensor>& input_factors,
                                        const std::optional<std::string>& post_op, std::optional<double> alpha,
                                        std::optional<double> beta, bool gated, const std::optional<std::string>& norm,
                                        const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                                        double epsilon, bool keep_norm);

Tensor expert_linear(Call& call, const Tensor& x, const Tensor& expert_indices, const Tensor& packed, int64_t format,
                     int64_t out_features, int64_t in_features, int64_t input_flags, const OptionalTensor& bias,
                     const OptionalTensor& row_sums, const OptionalTensor& input_factors);

Tensor embedding(Call& call, const Tensor& indices, const Tensor& packed, int64_t format, int64_t out_features,
                 int64_t in_features, int64_t input_flags, ScalarType dtype, const OptionalTensor& row_sums,
                 const OptionalTensor& input_factors);

}  // namespace qlx::ops
