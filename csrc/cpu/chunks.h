// The product of some prepared rows and one chunk of channels: the loops around the micro-kernel.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/threads.h"

namespace qlx::cpu {

// A problem's columns are the concatenated channels of its layers, each layer starting on a granule.
// The two layers of a gated problem have the same columns.
constexpr int64_t kColumnGranule = 2 * kPanelWidth;
int64_t count_columns(const LinearProblem&);

// For a thread's first chunk. Each chunk prefetches those of the next.
void prefetch_chunk_parameters(const LinearProblem&, Range columns);

// Computes at most kMaxChunkColumns columns, and meanwhile prefetches the weights of `next_columns`.
void multiply_chunk(const LinearProblem&, const Loops&, const MicroKernel&, const PreparedRows&, Range rows,
                    Range columns, Range next_columns);

}  // namespace qlx::cpu
