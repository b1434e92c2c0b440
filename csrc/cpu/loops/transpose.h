// Transposes by interleaving: log2(n) rounds over n vectors of n elements.
#pragma once

#include <utility>

#include "cpu/loops/arrays.h"

namespace qlx::cpu {
namespace {

template <class T>
struct Transposer {
  static constexpr int kBlockSize = sizeof(T) == 4 && kVectorBytes == 64 ? 16 : 16 / sizeof(T);
  typedef T Row __attribute__((vector_size(kBlockSize * sizeof(T)), aligned(sizeof(T)), may_alias));

  // Alternates the elements of `a` and `b`, from element `First` on.
  template <int First>
  QLX_INLINE Row interleave(Row a, Row b) {
    return [&]<int... I>(std::integer_sequence<int, I...>) QLX_LAMBDA {
      return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kBlockSize)...);
    }(std::make_integer_sequence<int, kBlockSize>{});
  }

  QLX_INLINE void transpose_block(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
    Row rows[kBlockSize];
#pragma GCC unroll 16
    for (int i = 0; i < kBlockSize; ++i) {
      rows[i] = *reinterpret_cast<const Row*>(from + i * from_stride);
    }
#pragma GCC unroll 4
    for (int round = 1; round < kBlockSize; round *= 2) {
      Row interleaved[kBlockSize];
#pragma GCC unroll 16
      for (int i = 0; i < kBlockSize / 2; ++i) {
        interleaved[2 * i] = interleave<0>(rows[i], rows[i + kBlockSize / 2]);
        interleaved[2 * i + 1] = interleave<kBlockSize / 2>(rows[i], rows[i + kBlockSize / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kBlockSize; ++i) rows[i] = interleaved[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kBlockSize; ++i) *reinterpret_cast<Row*>(to + i * to_stride) = rows[i];
  }

  static void transpose_matrix(const void* source, int64_t from_stride, void* target, int64_t to_stride, int64_t rows,
                               int64_t columns) {
    const auto* from = static_cast<const T*>(source);
    auto* to = static_cast<T*>(target);
    const int64_t blocked_rows = rows / kBlockSize * kBlockSize, blocked_columns = columns / kBlockSize * kBlockSize;
    for (int64_t r = 0; r < blocked_rows; r += kBlockSize) {
      for (int64_t c = 0; c < blocked_columns; c += kBlockSize)
        transpose_block(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
    }
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = c < blocked_columns ? blocked_rows : 0; r < rows; ++r)
        to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
};

void transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns,
               int64_t bytes) {
  const auto transpose_matrix = bytes == 1   ? Transposer<uint8_t>::transpose_matrix
                                : bytes == 2 ? Transposer<uint16_t>::transpose_matrix
                                : bytes == 4 ? Transposer<uint32_t>::transpose_matrix
                                             : Transposer<uint64_t>::transpose_matrix;
  transpose_matrix(from, from_stride, to, to_stride, rows, columns);
}

}  // namespace
}  // namespace qlx::cpu
