// Softmax attention, which would otherwise take a third of a quantized transformer's time.
#pragma once

#include "core/functions.h"
#include "core/operands.h"

namespace qlx {

constexpr int64_t kMaxHeadDepth = 4096;

// [batch, head, position, adjacent values]
struct HeadTensor {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t batch_stride = 0, head_stride = 0, position_stride = 0;
};

QLX_INLINE void* get_address(const HeadTensor& t, int64_t batch, int64_t head, int64_t position) {
  return advance(t.data, t.dtype, batch * t.batch_stride + head * t.head_stride + position * t.position_stride);
}

// [batch, head, query, key]. A float type is added to the scores, and uint8 is nonzero where a key is visible.
struct AttentionMask : HeadTensor {
  int64_t key_stride = 1;  // or 0
};

// out = softmax(cap(scale * query key^T) + bias + mask) value. Consecutive query heads may share a key head.
struct AttentionProblem {
  int64_t batch_size = 0, head_count = 0, key_head_count = 0, query_count = 0, key_count = 0;
  int64_t depth = 0, value_depth = 0;
  HeadTensor query, out;  // float32
  HeadTensor key, value;  // any float type
  // With data, these float32 tensors are first written to the last query_count positions of `key` and `value`.
  HeadTensor new_key, new_value;
  AttentionMask bias, mask;  // optional
  bool is_causal = false;    // query i sees keys 0 to i
  float scale = 1;
  float soft_cap = 0;    // cap(x) = soft_cap * tanh(x / soft_cap), unless this is 0
  StridedOperand sinks;  // optional: for each head, the score of an extra key whose value is zero
};

// e^x for x <= 0. A weight too small to change a sum is 0, which also avoids subnormals.
QLX_INLINE float compute_softmax_weight(float x) {
  const float shifted = mul_add(x, kLog2E, kIntegerShift), f = mul_add(x, kLog2E, kIntegerShift - shifted);
  // A minimax fit of 2^f for |f| <= 1/2, with a relative error of 1e-7.
  const float high = mul_add(mul_add(0.00132647273f, f, 0.00967151299f), f, 0.0555073358f);
  const float fraction = mul_add(mul_add(mul_add(high, f, 0.240222424f), f, 0.693147004f), f, 1.f);
  return x < -60.f ? 0.f : fraction * power_of_two(extract_shifted_integer(shifted));
}

QLX_INLINE float to_mask_bias(float value, DType dtype) {
  return dtype != DType::U8 ? value : value != 0 ? 0.f : -kInfinity;
}

QLX_INLINE float apply_soft_cap(float score, float cap) { return cap * hyperbolic_tangent(score * (1.f / cap)); }

// A query whose keys are all masked gives zeros, as in PyTorch.
QLX_INLINE float get_finite_maximum(float maximum) { return maximum == -kInfinity ? 0.f : maximum; }

// What the weighted sum of values is multiplied by, given the largest score and the sum of the weights.
QLX_INLINE float get_softmax_normalizer(const AttentionProblem& p, int64_t head, float maximum, float total) {
  if (total == 0.f) return 0.f;
  return 1.f / (p.sinks.data ? total + exponential(read_value(p.sinks, head) - maximum) : total);
}

}  // namespace qlx
