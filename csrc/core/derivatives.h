// The derivative of each elementwise function, from its input or from its output.
#pragma once

#include "core/functions.h"

namespace qlx {

// s * (1 - s) for the logistic s, without the cancellation.
QLX_INLINE float logistic_derivative(float x) {
  const float e = exponential(-magnitude(x));
  return e / ((1.f + e) * (1.f + e));
}

QLX_INLINE float swish_derivative(float scaled) {
  return logistic(scaled) + apply_gate(scaled, logistic_derivative(scaled));
}

QLX_INLINE float mish_derivative(float x) {
  const float e = exponential(minimum(x, 20.f)), d = mul_add(e, e + 2.f, 2.f);
  return mish_gate(x) + apply_gate(minimum(x, 20.f), 4.f * e * (e + 1.f) / (d * d));
}

QLX_INLINE float gelu_erf_derivative(float x) {
  const float tail = normal_tail(minimum(magnitude(x), kTailLimit));
  return (x > 0.f ? 1.f - tail : tail) + apply_gate(x, 0.398942280f * exponential(-0.5f * x * x));
}

QLX_INLINE float gelu_tanh_derivative(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  x = clamp(x, -20.f, 20.f);
  const float inner = x * mul_add(kCubic, x * x, kLinear);
  return mul_add(x * mul_add(3.f * kCubic, x * x, kLinear), logistic_derivative(inner), logistic(inner));
}

QLX_INLINE float hard_swish_derivative(float x, float alpha, float beta) {
  const float gate = mul_add(x, alpha, beta);
  return gate <= 0.f ? 0.f : gate >= 1.f ? 1.f : mul_add(x, alpha, gate);
}

// Like visit_function. With gradient_from_output, the callable takes f(x) in place of x.
template <class Visitor>
QLX_INLINE void visit_derivative(Function f, Visitor visit) {
  const float alpha = f.alpha, beta = f.beta;
  if (f.gradient_from_output) {
    switch (f.kind) {
      QLX_FORMULA(Tanh, mul_add(-x, x, 1.f));
      QLX_FORMULA(Elu, x > 0.f ? 1.f : x + alpha);
      QLX_FORMULA(Sqrt, 0.5f / x);
      QLX_FORMULA(Logistic, x * (1.f - x));
      QLX_FORMULA(Exp, x);
      default:
        break;  // relu and clip_v2 have the same formula for input and output
    }
  }
  switch (f.kind) {
    case FunctionKind::Count:
      QLX_FORMULA(None, 1.f);
      QLX_FORMULA(Relu, x > 0.f ? 1.f : alpha);
      QLX_FORMULA(Elu, x > 0.f ? 1.f : alpha * exponential(minimum(x, 0.f)));
      QLX_FORMULA(Swish, swish_derivative(alpha * x));
      QLX_FORMULA(Linear, alpha);
      QLX_FORMULA(SoftRelu, logistic(alpha * x));
      QLX_FORMULA(HardSigmoid, magnitude(hard_sigmoid(x, alpha, beta) - 0.5f) < 0.5f ? alpha : 0.f);
      QLX_FORMULA(HardSwish, hard_swish_derivative(x, alpha, beta));
      QLX_FORMULA(Clip, (alpha < x) & (x <= beta) ? 1.f : 0.f);
      QLX_FORMULA(ClipV2, (alpha < x) & (x < beta) ? 1.f : 0.f);
      QLX_FORMULA(Exp, exponential(x));
      QLX_FORMULA(Log, 1.f / x);
      QLX_FORMULA(Tanh, 4.f * logistic_derivative(2.f * x));
      QLX_FORMULA(Square, 2.f * x);
      QLX_FORMULA(Abs, x == 0.f ? 0.f : copy_sign(1.f, x));
      QLX_FORMULA(Sqrt, 0.5f / __builtin_sqrtf(x));
      QLX_FORMULA(Logistic, logistic_derivative(x));
      QLX_FORMULA(Mish, mish_derivative(x));
      QLX_FORMULA(GeluErf, gelu_erf_derivative(x));
      QLX_FORMULA(GeluTanh, gelu_tanh_derivative(x));
      QLX_FORMULA(Round, 0.f);
    case FunctionKind::Pow:
      return visit_power(alpha * beta, beta == 0.f ? 0.f : beta - 1.f, visit);
  }
}

}  // namespace qlx
