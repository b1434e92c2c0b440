// The work that one thread does for a LinearProblem. Nothing here starts or waits for threads, so a caller that is
// already inside a parallel region can schedule the steps itself.
#pragma once

#include "cpu/partition.h"

namespace qlx::cpu {

class LinearSteps {
 public:
  // `problem` is dense, has packed weights, and outlives this object.
  LinearSteps(const LinearProblem& problem, const Kernel& kernel);

  int64_t get_column_count() const { return column_count_; }
  Partition choose_partition(int64_t row_count, int64_t thread_count) const;

  // In the calling thread's Scratch::Rows, so they are valid until its next call. Other threads may use them.
  PreparedRows allocate_rows(int64_t first_row, int64_t row_count) const;
  // Runs the prologue for `range`, which counts from the first row of `rows`.
  void prepare_rows(const PreparedRows& rows, Range range, bool write_norm) const;

  // Writes the output for `range` and for each chunk of columns. `get_chunk(i)` returns an empty range after the last
  // chunk. `claim_chunk(i)` returns whether to compute chunk i, and is called once chunk i - 1 is written.
  template <class GetChunk, class ClaimChunk>
  void multiply_chunks(const PreparedRows& rows, Range range, GetChunk get_chunk, ClaimChunk claim_chunk) const {
    if (micro_kernel_.begin_tiles) micro_kernel_.begin_tiles();
    for (int64_t i = 0; claim_chunk(i); ++i)
      multiply_chunk(problem_, loops_, micro_kernel_, rows, range, get_chunk(i), get_chunk(i + 1));
    if (micro_kernel_.end_tiles) micro_kernel_.end_tiles();
  }

  // The same for all of `columns`, which starts on a multiple of kColumnGranule.
  void multiply_columns(const PreparedRows& rows, Range range, Range columns, int64_t chunk_columns) const;

 private:
  const LinearProblem& problem_;
  const Loops& loops_;
  const MicroKernel& micro_kernel_;
  const bool has_weight_zero_points_;
  const int64_t term_count_, column_count_;
};

// Chunk `index` of `columns`; empty if there is no such chunk.
inline Range get_chunk_range(Range columns, int64_t chunk_columns, int64_t index) {
  const int64_t begin = columns.begin + index * chunk_columns;
  return index < 0 || begin >= columns.end ? Range{} : Range{begin, minimum(begin + chunk_columns, columns.end)};
}

}  // namespace qlx::cpu
