// Explicit vectors, for the loops that the compiler does not vectorize: shuffles and sums.
#pragma once

#include <utility>

#include "cpu/loops/arrays.h"

namespace qlx::cpu {
namespace {

constexpr int kLanes = kVectorBytes / sizeof(float);
using Floats = float __attribute__((vector_size(kVectorBytes)));
// A typedef, because clang ignores an alignment in the type of an alias declaration. Template argument deduction
// drops the alignment too, so copy these to Floats instead of passing pointers to them.
typedef float UnalignedFloats __attribute__((vector_size(kVectorBytes), aligned(alignof(float))));
static_assert(alignof(UnalignedFloats) == alignof(float));
using Integers = int32_t __attribute__((vector_size(kVectorBytes)));
using qlx::mul_add;

QLX_INLINE UnalignedFloats* as_vectors(float* data) { return reinterpret_cast<UnalignedFloats*>(data); }
QLX_INLINE const UnalignedFloats* as_vectors(const float* data) {
  return reinterpret_cast<const UnalignedFloats*>(data);
}

QLX_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
#ifdef __AVX512F__
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

template <class Vector>
QLX_INLINE Vector max_lanes(Vector a, Vector b) {
  return a < b ? b : a;
}

// Exchanges lane i with lane i ^ Distance.
template <int Distance, class Vector>
QLX_INLINE Vector swap_lanes(Vector v) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) QLX_LAMBDA {
    return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Distance = kLanes / 2, class Vector, class Combine>
QLX_INLINE auto reduce(Vector v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce<Distance / 2>(combine(v, swap_lanes<Distance>(v)), combine);
  }
}

QLX_INLINE float sum_lanes(Floats v) {
  return reduce(v, [](Floats a, Floats b) QLX_LAMBDA { return a + b; });
}

// Sums term(x) in a fixed order.
template <class Term>
QLX_INLINE float sum_terms(const float* x, int64_t count, Term term) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) sums[v] += term(as_vectors(x + i)[v]);
  }
  for (; i + kLanes <= count; i += kLanes) sums[0] += term(*as_vectors(x + i));
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += term(x[i]);
  return sum;
}

QLX_INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) sums[v] = mul_add(as_vectors(a + i)[v], as_vectors(b + i)[v], sums[v]);
  }
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace
}  // namespace qlx::cpu
