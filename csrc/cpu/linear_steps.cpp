#include "cpu/linear_steps.h"

#include "cpu/scratch.h"

namespace qlx::cpu {
namespace {

// Shorter rows spend too little of their time in the tiles to give up precision for them.
constexpr int64_t kMinHeadroomDepth = 256;

// Callers often pass weight zero points that are all 0, and those should cost nothing.
bool has_weight_zero_points(const LinearProblem& problem) {
  bool found = false;
  for (int64_t i = 0; i < problem.layer_count; ++i) {
    const StridedOperand& zero_point = problem.layers[i].zero_point;
    const int64_t count = zero_point.stride == 0 ? 1 : problem.layers[i].weight.channel_count;
    if (zero_point.stride == 1) {
      const auto* bytes = static_cast<const char*>(zero_point.data);
      found |=
          bytes[0] != 0 || __builtin_memcmp(bytes, bytes + 1, count * get_element_bytes(zero_point.dtype) - 1) != 0;
    } else {
      for (int64_t n = 0; n < count; ++n) found |= read_value(zero_point, n) != 0;
    }
  }
  return found;
}

}  // namespace

LinearSteps::LinearSteps(const LinearProblem& problem, const Kernel& kernel)
    : problem_(problem),
      loops_(kernel.loops),
      micro_kernel_(select_micro_kernel(kernel, problem.layers[0].weight.format)),
      has_weight_zero_points_(has_weight_zero_points(problem)),
      term_count_(problem.input.weight_only && micro_kernel_.activation_dtype != DType::F32 ? 2 : 1),
      column_count_(count_columns(problem)) {}

Partition LinearSteps::choose_partition(int64_t row_count, int64_t thread_count) const {
  const Activations& in = problem_.input;
  return cpu::choose_partition(
      {row_count, column_count_ * (problem_.gated ? 2 : 1), in.depth, !is_byte_integer(in.x.dtype), term_count_},
      micro_kernel_, thread_count);
}

PreparedRows LinearSteps::allocate_rows(int64_t first_row, int64_t row_count) const {
  const Activations& in = problem_.input;
  const int64_t depth = get_padded_depth(in.depth), block_count = in.block_size == 0 ? 0 : depth / in.block_size;
  const int64_t stride =
      get_padded_row_stride(depth * get_element_bytes(micro_kernel_.activation_dtype) * micro_kernel_.row_expansion +
                            block_count * sizeof(BlockParameters));
  const bool has_headroom = in.allows_headroom && !in.weight_only && in.depth >= kMinHeadroomDepth;
  const int64_t value_bytes = round_up(row_count * term_count_, kRowGranule) * stride;
  auto* memory = get_scratch<uint8_t>(Scratch::Rows, value_bytes + row_count * sizeof(RowParameters));
  return {.values = memory,
          .row_stride = stride,
          .dtype = micro_kernel_.activation_dtype,
          .term_count = term_count_,
          .parameters = reinterpret_cast<RowParameters*>(memory + value_bytes),
          .has_sums = has_weight_zero_points_,
          .first_row = first_row,
          .row_count = row_count,
          .preferred_rms = has_headroom ? micro_kernel_.preferred_rms : 0};
}

void LinearSteps::prepare_rows(const PreparedRows& rows, Range range, bool write_norm) const {
  const Activations& in = problem_.input;
  loops_.prepare_rows(in, rows, range.begin, range.end,
                      get_scratch<float>(Scratch::FloatRow, get_padded_depth(in.depth)), write_norm);
  if (!micro_kernel_.annotate_row || rows.row_count * term_count_ < micro_kernel_.min_annotated_rows || in.depth == 0)
    return;
  for (int64_t row = range.begin * term_count_; row < range.end * term_count_; ++row)
    micro_kernel_.annotate_row(rows.values + row * rows.row_stride, in.depth);
}

void LinearSteps::multiply_columns(const PreparedRows& rows, Range range, Range columns, int64_t chunk_columns) const {
  multiply_chunks(
      rows, range, [&](int64_t index) { return get_chunk_range(columns, chunk_columns, index); },
      [&](int64_t index) { return columns.begin + index * chunk_columns < columns.end; });
}

}  // namespace qlx::cpu
