// How a product is divided among threads and into blocks that fit the cache.
#pragma once

#include "cpu/chunks.h"

namespace qlx::cpu {

struct Workload {
  int64_t row_count, column_count, depth;
  bool has_float_input;
  int64_t term_count = 1;
};

struct Partition {
  int64_t row_parts, column_parts;
  bool shares_rows;        // threads quantize the rows together, rather than each for itself
  int64_t row_block_size;  // quantized at once, per row part
  int64_t chunk_columns;   // their weights are applied to a whole row block before the next are read
};

Partition choose_partition(const Workload& work, const MicroKernel& kernel, int64_t thread_count);

}  // namespace qlx::cpu
