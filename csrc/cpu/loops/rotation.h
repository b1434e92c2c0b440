// The block Hadamard rotation on CPU vectors.
#pragma once

#include "core/row_quantization.h"
#include "cpu/loops/vectors.h"

namespace qlx::cpu {
namespace {

struct VectorLanes {
  static constexpr int kWidth = kLanes;

  template <int Distance>
  QLX_INLINE Floats butterfly(Floats v) {
    Floats signs;
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) signs[i] = i & Distance ? -1.f : 1.f;
    return mul_add(v, signs, swap_lanes<Distance>(v));
  }
};

constexpr int kVectorsPerRotation = kRotationBlock / kLanes;

struct RotationFactors {
  float values[kRotationBlock] = {};
  constexpr RotationFactors() {
    for (int i = 0; i < kRotationBlock; ++i) values[i] = get_rotation_factor(i);
  }
};
constexpr RotationFactors kRotationFactors;

template <bool IsInverse = false>
QLX_INLINE void rotate_block(Floats* block) {
#pragma GCC unroll 16
  for (int v = 0; v < kVectorsPerRotation; ++v)
    block[v] *= IsInverse ? Floats{} + 0.125f : as_vectors(kRotationFactors.values)[v];
  apply_hadamard(VectorLanes{}, block);
#pragma GCC unroll 16
  for (int v = 0; IsInverse && v < kVectorsPerRotation; ++v) block[v] *= 8.f * as_vectors(kRotationFactors.values)[v];
}

}  // namespace
}  // namespace qlx::cpu
