// Copies the rows of a PermutationProblem.
#include <cstring>

#include "core/error.h"
#include "cpu/backend.h"

namespace qlx::cpu {
namespace {

// A constant size turns the copy of a short row into a single move.
template <int64_t Bytes>
void copy_rows(const PermutationProblem p, int64_t begin, int64_t end) {
  constexpr int64_t kPrefetchRows = 8;
  const int64_t bytes = Bytes ? Bytes : p.row_bytes;
  for (int64_t row = begin; row < end; ++row) {
    if (!Bytes)
      __builtin_prefetch(p.src + read_index(p.indices, minimum(row + kPrefetchRows, end - 1)) * p.src_row_stride);
    std::memcpy(p.dst + row * bytes, p.src + read_index(p.indices, row) * p.src_row_stride, bytes);
  }
}

}  // namespace

void CpuBackend::run(const PermutationProblem& p) {
  for (int64_t row = 0; row < p.row_count; ++row) {
    const int64_t index = read_index(p.indices, row);
    QLX_REQUIRE(index >= 0 && index < p.row_count, "indices[", row, "] is ", index, "; accepted: 0 to ",
                p.row_count - 1);
  }
  if (p.row_bytes == 0) return;
  const int64_t bytes = p.row_bytes;
  const auto copy = bytes == 1   ? copy_rows<1>
                    : bytes == 2 ? copy_rows<2>
                    : bytes == 4 ? copy_rows<4>
                    : bytes == 8 ? copy_rows<8>
                                 : copy_rows<0>;
  for_each_range(threads_, p.row_count, ceil_div(bytes, 4), [&](int64_t begin, int64_t end) { copy(p, begin, end); });
}

}  // namespace qlx::cpu
