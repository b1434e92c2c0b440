#include "torch/attention_op.h"

#include <cmath>

#include "torch/attention_mask.h"

namespace qlx::ops {
namespace {

HeadTensor read_heads(Call& call, const char* name, const Tensor& tensor) {
  call.require(name, tensor, {DType::F32});
  QLX_REQUIRE(tensor.rank() == 4 && tensor.sizes()[3] <= kMaxHeadDepth, name, " has shape ",
              ShapeFormatter{tensor.sizes()}, "; accepted: [batch, head, position, at most ", kMaxHeadDepth, "]");
  const Tensor& source = tensor.strides()[3] == 1 ? tensor : call.contiguous(tensor);
  const Sizes strides = source.strides();
  return {source.input_data(), DType::F32, strides[0], strides[1], strides[2]};
}

}  // namespace

Tensor run_attention(cpu::CpuBackend& backend, Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& mask, bool causal, std::optional<double> scale) {
  AttentionProblem p{.query = read_heads(call, "query", query),
                     .key = read_heads(call, "key", key),
                     .value = read_heads(call, "value", value),
                     .is_causal = causal};
  const Sizes q = query.sizes(), k = key.sizes(), v = value.sizes();
  const bool fits =
      k[0] == q[0] && k[1] > 0 && q[1] % k[1] == 0 && k[3] == q[3] && v[0] == k[0] && v[1] == k[1] && v[2] == k[2];
  QLX_REQUIRE(fits, "query, key and value have shapes ", ShapeFormatter{q}, ", ", ShapeFormatter{k}, " and ",
              ShapeFormatter{v}, "; accepted: [B, G * H, L, D], [B, H, S, D] and [B, H, S, E]");
  std::tie(p.batch_size, p.head_count, p.query_count, p.depth) = std::tie(q[0], q[1], q[2], q[3]);
  std::tie(p.key_head_count, p.key_count, p.value_depth) = std::tie(k[1], k[2], v[3]);
  p.scale = static_cast<float>(scale ? require_finite("scale", *scale) : 1 / std::sqrt(maximum<int64_t>(p.depth, 1)));
  if (mask) p.mask = read_attention_mask(call, mask, {DType::F32}, p);
  Tensor out = call.empty(Dims{q[0], q[2], q[1], v[3]}, DType::F32);
  p.out = {out.output_data(), DType::F32, out.strides()[0], out.strides()[2], out.strides()[1]};
  if (out.numel() > 0) backend.run(p);
  return out;
}

}  // namespace qlx::ops
