// scaled_dot_product_attention on the CPU, for compiled graphs. The result is [batch, query, head, depth].
#pragma once

#include "cpu/backend.h"
#include "torch/call.h"

namespace qlx::ops {

Tensor run_attention(cpu::CpuBackend& backend, Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& mask, bool causal, std::optional<double> scale);

}  // namespace qlx::ops
