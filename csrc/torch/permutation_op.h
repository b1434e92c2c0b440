// Reorders the first dimension of a tensor.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

Tensor batch_permutation(Call& call, const Tensor& x, const Tensor& indices);

}  // namespace qlx::ops
