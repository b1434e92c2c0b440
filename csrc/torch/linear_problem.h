// Every form of the linear layer is checked here, on its way to one LinearProblem.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

inline const OptionalTensor kNoTensor;

struct InputArguments {
  const char* name;
  const Tensor& x;
  Scale scale{"x_scale", kNoTensor, {}};
  ZeroPoint zero_point{"x_zero_point", kNoTensor, {}};
  bool rotate = false;
  std::optional<ScalarType> quantized = {};
};

struct WeightArguments {
  const char* name;
  const Tensor& weight;
  Scale scale;
  const Tensor& bias;
  ZeroPoint zero_point{"w_zero_point", kNoTensor, {}};
  bool accept_plain = false;
  DType dtype = DType::I8;
};

struct OtherArguments {
  const Tensor& other = kNoTensor;
  double scale = 1, alpha = 1;
  ZeroPoint zero_point{"other_zero_point", kNoTensor, {}};
  bool is_accumulator = false;
};

struct OutputArguments {
  const char* dtype_name;
  std::optional<ScalarType> dtype;
  Scale scale{"out_scale", kNoTensor, {}};
  ZeroPoint zero_point{"out_zero_point", kNoTensor, {}};
  bool rounds_through_half = false;  // an e4m3 result is first rounded to float16, as in oneDNN
};

struct NormArguments {
  const std::optional<std::string>& name;
  const Tensor &weight, &bias;
  double epsilon;
  bool keep;
};

Norm read_norm(Call& call, const NormArguments& norm, int64_t depth);
Activations read_input(Call& call, const InputArguments& input);
// Fills the layer's weight, scales, zero points and bias.
Layer read_layer(Call& call, const WeightArguments& weight, int64_t depth);
// A bias or the like: `count` floats along the last dimension, or a scalar.
StridedOperand read_vector(Call& call, const char* name, const Tensor& vector, int64_t count, DTypes accepted);
// The leading dimensions of `x`, then `channels`.
Dims get_output_shape(const Tensor& x, int64_t channels);

inline Matrix get_output_matrix(const Tensor& out) { return {out.output_data(), out.dtype(), out.sizes().back()}; }

// Sets each layer's `out`, and the norm's if `keep_norm` is set. The first layer of a gated pair has none.
std::vector<Tensor> allocate_fused_outputs(Call& call, const Tensor& x, bool gated, bool keep_norm,
                                           std::span<Layer> layers, Norm& norm);

// Completes `layer` with its addend and output, and runs it. `in` was read from `input`.
Tensor run_layer(Call& call, const InputArguments& input, Activations& in, Layer& layer, const OtherArguments&,
                 const OutputArguments&);
// For e4m3 activations and weights, which multiply in float32. Their zero points must be 0.
Tensor run_fp8_linear(Call& call, const InputArguments&, const WeightArguments&, const OtherArguments&,
                      Function post_op, const OutputArguments&);
Tensor run_linear(Call& call, const InputArguments&, const WeightArguments&, const OtherArguments&, Function post_op,
                  const OutputArguments&);

}  // namespace qlx::ops
