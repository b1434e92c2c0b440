#include "cpu/partition.h"

#include "platform/platform.h"

namespace qlx::cpu {
namespace {

// Cycles, from profiles of whole models, whose weights are cold in each core's cache.
constexpr double kPerWeightByte = 0.08, kPerSharedByte = 0.08, kPerFloatInput = 0.5, kPerByteInput = 0.05,
                 kPerOutput = 0.25;
constexpr double kPerParallelRegion = 3000;

int64_t get_l2_bytes() {
  static const int64_t bytes = clamp<int64_t>(platform::get_l2_cache_bytes(), 512 << 10, 2 << 20);
  return bytes;
}

// The largest multiple of `granule` up to `limit` that divides `total` into nearly equal blocks.
int64_t choose_block_size(int64_t total, int64_t limit, int64_t granule) {
  const int64_t block_count = ceil_div(total, maximum(limit / granule * granule, granule));
  return round_up(ceil_div(total, block_count), granule);
}

}  // namespace

Partition choose_partition(const Workload& work, const MicroKernel& kernel, int64_t thread_count) {
  const int64_t depth = maximum(get_padded_depth(work.depth), kDepthBlock);
  const int64_t max_row_block_size = minimum<int64_t>(
      get_l2_bytes() * 3 / 8 / (depth * work.term_count * get_element_bytes(kernel.activation_dtype)), 1024);
  // Streamed weights need not stay in the cache, and each chunk's setup interrupts the stream.
  const bool is_streaming = work.row_count * work.term_count <= kMaxStreamingRows;
  const int64_t chunk_limit = minimum(get_l2_bytes() / (is_streaming ? 2 : 16) / depth, kMaxChunkColumns);
  const double per_input = work.has_float_input ? kPerFloatInput : kPerByteInput;

  Partition best{};
  double best_cycles = 0;
  const auto evaluate_candidate = [&](int64_t row_parts, int64_t column_parts) {
    const int64_t rows = partition_range(work.row_count, kRowGranule, row_parts, 0).end;
    const int64_t columns = partition_range(work.column_count, kColumnGranule, column_parts, 0).end;
    const int64_t row_block_size = choose_block_size(rows, max_row_block_size, 2 * kRowGranule);
    const auto inputs = static_cast<double>(rows * depth),
               row_block_count = static_cast<double>(ceil_div(rows, row_block_size));
    const double private_cycles = inputs * per_input;
    const double shared_cycles =
        private_cycles / column_parts + inputs * kPerSharedByte + (2 * row_block_count - 1) * kPerParallelRegion;
    const double cycles = inputs * work.term_count * columns / kernel.macs_per_cycle +
                          row_block_count * columns * depth * kPerWeightByte + kPerOutput * rows * columns +
                          minimum(private_cycles, shared_cycles) + (row_parts * column_parts > 1) * kPerParallelRegion;
    if (best.row_parts != 0 && cycles >= best_cycles) return;
    best = {row_parts, column_parts, shared_cycles < private_cycles, row_block_size,
            maximum(chunk_limit / kTileColumns, int64_t{1}) * kTileColumns};
    best_cycles = cycles;
  };

  evaluate_candidate(1, 1);
  for (int64_t row_parts = 1; row_parts <= minimum(thread_count, ceil_div(work.row_count, kRowGranule)); ++row_parts) {
    evaluate_candidate(row_parts, minimum(thread_count / row_parts, ceil_div(work.column_count, kColumnGranule)));
  }
  return best;
}

}  // namespace qlx::cpu
