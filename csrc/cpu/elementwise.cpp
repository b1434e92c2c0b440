// Splits an ElementwiseProblem into spans along its last dimension, through square blocks if it transposes.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/scratch.h"

namespace qlx::cpu {
namespace {

void advance_span(ElementwiseSpan& span, const ElementwiseProblem& p, int dimension, int64_t step_count) {
  const auto get_offset = [&](const View& view) { return view.data ? view.strides[dimension] * step_count : 0; };
  span.src += get_offset(p.src);
  span.dst += get_offset(p.dst);
  span.gradient += get_offset(p.gradient);
  span.src_scale += get_offset(p.src_scale.view);
  span.src_zero_point += get_offset(p.src_zero_point.view);
  span.dst_scale += get_offset(p.dst_scale.view);
  span.dst_zero_point += get_offset(p.dst_zero_point.view);
}

// The dimension along which the source is contiguous, if that is not the last one; else -1.
int find_transposed_dim(const ElementwiseProblem& p) {
  const int last_dim = p.shape.rank - 1;
  for (int d = 0; d < last_dim && p.src.strides[last_dim] > 1; ++d) {
    if (p.src.strides[d] == 1) return d;
  }
  return -1;
}

// A copy moves bytes, which keeps every int32 and every NaN as it is.
void copy_span(const ElementwiseProblem& p, const ElementwiseSpan& span) {
  const int last_dim = p.shape.rank - 1;
  const int64_t bytes = get_element_bytes(p.src.dtype), from_stride = span.staged_src ? 1 : p.src.strides[last_dim],
                to_stride = p.dst.strides[last_dim];
  const auto* from =
      static_cast<const char*>(span.staged_src ? span.staged_src : advance(p.src.data, p.src.dtype, span.src));
  auto* to = static_cast<char*>(advance(p.dst.data, p.dst.dtype, span.dst));
  if (from_stride == 1 && to_stride == 1) return void(std::memmove(to, from, span.count * bytes));
  const auto copy_as = [&]<class T>(T) {
    for (int64_t i = 0, count = span.count; i < count; ++i)
      std::memcpy(to + i * to_stride * sizeof(T), from + i * from_stride * sizeof(T), sizeof(T));
  };
  bytes == 1   ? copy_as(int8_t{})
  : bytes == 2 ? copy_as(int16_t{})
  : bytes == 4 ? copy_as(int32_t{})
               : copy_as(int64_t{});
}

}  // namespace

void CpuBackend::run(const ElementwiseProblem& p) {
  constexpr int64_t kBlockRows = 256, kBlockColumns = 256, kStagedStride = kBlockColumns + 16;
  const int last_dim = p.shape.rank - 1, transposed_dim = find_transposed_dim(p);
  const auto process_span = is_copy(p) ? copy_span : kernel_.loops.run_elementwise;

  // A block has get_block_size(d) elements in dimension d. Its rows are indexed by `row_dim`.
  const int row_dim = transposed_dim >= 0 ? transposed_dim : last_dim - 1;
  const int64_t block_width = minimum(p.shape.sizes[last_dim], transposed_dim >= 0         ? kBlockColumns
                                                               : process_span == copy_span ? 16 * kMaxSpanLength
                                                                                           : kMaxSpanLength);
  const int64_t block_height =
      row_dim < 0
          ? 1
          : minimum(p.shape.sizes[row_dim], transposed_dim >= 0 ? kBlockRows : ceil_div(kMaxSpanLength, block_width));
  const auto get_block_size = [&](int d) { return d == last_dim ? block_width : d == row_dim ? block_height : 1; };
  int64_t grid[kMaxRank], block_count = 1;
  for (int d = 0; d <= last_dim; ++d) block_count *= grid[d] = ceil_div(p.shape.sizes[d], get_block_size(d));

  for_each_range(threads_, block_count, block_width * block_height, [&](int64_t begin, int64_t end) {
    const int64_t bytes = get_element_bytes(p.src.dtype);
    char* staged =
        transposed_dim >= 0 ? get_scratch<char>(Scratch::Rows, block_height * kStagedStride * bytes) : nullptr;
    for (int64_t index = begin; index < end; ++index) {
      ElementwiseSpan span{};
      int64_t row_count = 1;
      for (int64_t d = last_dim, rest = index; d >= 0; rest /= grid[d--]) {
        const int64_t start = rest % grid[d] * get_block_size(d),
                      extent = minimum(get_block_size(d), p.shape.sizes[d] - start);
        advance_span(span, p, d, start);
        if (d == last_dim) span.count = extent;
        if (d == row_dim) row_count = extent;
      }
      if (transposed_dim >= 0)
        kernel_.loops.transpose(advance(p.src.data, p.src.dtype, span.src), p.src.strides[last_dim], staged,
                                kStagedStride, span.count, row_count, bytes);
      for (int64_t row = 0; row < row_count; ++row) {
        if (row > 0) advance_span(span, p, row_dim, 1);
        if (transposed_dim >= 0) span.staged_src = staged + row * kStagedStride * bytes;
        process_span(p, span);
      }
    }
  });
}

}  // namespace qlx::cpu
