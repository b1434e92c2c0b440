// Conversion to and from the OCP microscaling formats.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

std::tuple<Tensor, Tensor> mx_quantize(Call& call, const Tensor& x, ScalarType dtype);
Tensor mx_dequantize(Call& call, const Tensor& values, const Tensor& scales, ScalarType dtype);

}  // namespace qlx::ops
