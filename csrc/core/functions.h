// The elementwise functions, for the stand-alone operator and the linear's epilogue alike.
#pragma once

#include "core/transcendental.h"

namespace qlx {

// Exported programs hold these numbers: add new ones just before Count.
enum class FunctionKind : int32_t {
  None,
  Relu,
  Elu,
  Swish,
  Linear,
  SoftRelu,
  HardSigmoid,
  HardSwish,
  Clip,
  ClipV2,
  Exp,
  Log,
  Tanh,
  Square,
  Abs,
  Sqrt,
  Logistic,
  Mish,
  Pow,
  GeluErf,
  GeluTanh,
  Round,
  Count,
};

struct Function {
  FunctionKind kind = FunctionKind::None;
  float alpha = 0, beta = 0;
  bool gradient_from_output = false;
};

QLX_INLINE float logistic(float x) { return 1.f / one_plus_exp(-x); }
QLX_INLINE float hard_sigmoid(float x, float alpha, float beta) { return clamp(mul_add(x, alpha, beta), 0.f, 1.f); }

// x * gate, where a gate of 0 gives 0 for an infinite x too.
QLX_INLINE float apply_gate(float x, float gate) { return gate == 0.f ? 0.f : x * gate; }

// tanh(log(1 + e^x))
QLX_INLINE float mish_gate(float x) {
  const float e = exponential(minimum(x, 20.f)), n = e * (e + 2.f);
  return n / (n + 2.f);
}

QLX_INLINE float soft_relu(float x, float alpha) {
  const float scaled = alpha * x;
  return mul_add(log_one_plus(exponential(-magnitude(scaled))), 1.f / alpha, scaled < 0.f ? 0.f : x);
}

template <float (*Tail)(float)>
QLX_INLINE float gelu(float x) {
  const float a = minimum(magnitude(x), kTailLimit);
  return mul_add(-a, Tail(a), maximum(x, 0.f));
}

// Calls `visit` with x -> alpha * x^beta. Common exponents need no logarithm.
template <class Visitor>
QLX_INLINE void visit_power(float alpha, float beta, Visitor visit) {
  if (beta == 1.f) return visit([=](float x) QLX_LAMBDA { return alpha * x; });
  if (beta == 2.f) return visit([=](float x) QLX_LAMBDA { return alpha * (x * x); });
  if (beta == 3.f) return visit([=](float x) QLX_LAMBDA { return alpha * (x * x * x); });
  if (beta == -1.f) return visit([=](float x) QLX_LAMBDA { return alpha / x; });
  if (beta == -2.f) return visit([=](float x) QLX_LAMBDA { return alpha / (x * x); });
  if (beta == 0.5f) return visit([=](float x) QLX_LAMBDA { return alpha * __builtin_sqrtf(x); });
  if (beta == -0.5f) return visit([=](float x) QLX_LAMBDA { return alpha / __builtin_sqrtf(x); });
  visit([=](float x) QLX_LAMBDA { return alpha * power(x, beta); });
}

#define QLX_FORMULA(kind, expression) \
  case FunctionKind::kind:            \
    return visit([=]([[maybe_unused]] float x) QLX_LAMBDA { return expression; })

// Calls `visit` with the function as a callable, so that a loop around it has no switch inside.
template <class Visitor>
QLX_INLINE void visit_function(Function f, Visitor visit) {
  const float alpha = f.alpha, beta = f.beta;
  if (f.kind == FunctionKind::Relu && alpha == 0.f) return visit([](float x) QLX_LAMBDA { return maximum(x, 0.f); });
  switch (f.kind) {
    case FunctionKind::Count:
      QLX_FORMULA(None, x);
      QLX_FORMULA(Relu, x > 0.f ? x : alpha * x);
      QLX_FORMULA(Elu, x > 0.f ? x : alpha * exp_minus_one(minimum(x, 0.f)));
      QLX_FORMULA(Swish, apply_gate(x, logistic(alpha * x)));
      QLX_FORMULA(Linear, mul_add(x, alpha, beta));
      QLX_FORMULA(SoftRelu, soft_relu(x, alpha));
      QLX_FORMULA(HardSigmoid, hard_sigmoid(x, alpha, beta));
      QLX_FORMULA(HardSwish, apply_gate(x, hard_sigmoid(x, alpha, beta)));
    case FunctionKind::Clip:
      QLX_FORMULA(ClipV2, clamp(x, alpha, beta));
      QLX_FORMULA(Exp, exponential(x));
      QLX_FORMULA(Log, logarithm(x));
      QLX_FORMULA(Tanh, hyperbolic_tangent(x));
      QLX_FORMULA(Square, x * x);
      QLX_FORMULA(Abs, magnitude(x));
      QLX_FORMULA(Sqrt, __builtin_sqrtf(x));
      QLX_FORMULA(Logistic, logistic(x));
      QLX_FORMULA(Mish, apply_gate(x, mish_gate(x)));
      QLX_FORMULA(GeluErf, gelu<normal_tail>(x));
      QLX_FORMULA(GeluTanh, gelu<tanh_normal_tail>(x));
      QLX_FORMULA(Round, round_half_even(x));
    case FunctionKind::Pow:
      return visit_power(alpha, beta, visit);
  }
}

}  // namespace qlx
