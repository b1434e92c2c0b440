// What the AVX2 schemes share.
#pragma once

#include "cpu/kernels/x86_intrinsics.h"
#include "cpu/tile.h"

namespace qlx::cpu {
namespace {

using Words = uint16_t __attribute__((vector_size(32)));
using Sums = uint32_t __attribute__((vector_size(32)));

QLX_INLINE __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
QLX_INLINE void store(int32_t* to, Sums sums) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(sums)); }
QLX_INLINE void add_to(int32_t* to, Sums addend) { store(to, Sums(load(to)) + addend); }
QLX_INLINE Sums multiply_add_words(Words a, Words b) { return Sums(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

QLX_INLINE Words broadcast(const void* from) {
  int32_t packed_bytes;
  __builtin_memcpy(&packed_bytes, from, sizeof(packed_bytes));
  return Words(_mm256_set1_epi32(packed_bytes));
}

// Keeps a sum in its register: GCC otherwise regroups the unrolled additions and spills.
template <class Vector>
QLX_INLINE void pin_to_register([[maybe_unused]] Vector& sum) {
#ifdef __AVX2__
  asm("" : "+x"(sum));
#endif
}

}  // namespace
}  // namespace qlx::cpu
