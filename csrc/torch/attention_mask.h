// The mask argument of attention.
#pragma once

#include "core/attention_problem.h"
#include "torch/call.h"

namespace qlx::ops {

// `mask` is boolean or has one of `float_types`, and broadcasts to the scores of `p`.
inline AttentionMask read_attention_mask(Call& call, const Tensor& mask, DTypes float_types,
                                         const AttentionProblem& p) {
  call.require_device("mask", mask);
  const DType dtype = mask.type().code == aoti_torch_dtype_bool() ? DType::U8 : call.require("mask", mask, float_types);
  const Dims scores{p.batch_size, p.head_count, p.query_count, p.key_count};
  std::optional<Dims> strides = broadcast_strides(mask.sizes(), mask.strides(), scores);
  QLX_REQUIRE(strides, "mask has shape ", ShapeFormatter{mask.sizes()}, "; accepted: one that broadcasts to ",
              ShapeFormatter{scores});
  const Tensor* source = &mask;
  if (p.key_count > 1 && strides->back() > 1) {
    Dims sizes = scores;
    for (int d = 0; d < 3; ++d) sizes[d] = (*strides)[d] == 0 ? minimum<int64_t>(sizes[d], 1) : sizes[d];
    source = &call.retain(mask.view(sizes, *strides).contiguous_copy());
    strides = broadcast_strides(sizes, source->strides(), scores);
  }
  return {{source->input_data(), dtype, (*strides)[0], (*strides)[1], (*strides)[2]},
          p.key_count > 1 ? strides->back() : 1};
}

}  // namespace qlx::ops
