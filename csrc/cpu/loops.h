// Everything around the integer product, as plain loops that are compiled once per vector width.
#pragma once

#include "core/problems.h"
#include "core/row_program.h"
#include "cpu/attention_tasks.h"
#include "cpu/tile.h"

namespace qlx::cpu {

// What the epilogue needs to know about one row of activations.
struct RowParameters {
  float scale, multiplier;  // see split_scale(); where the tile applies the scales, only `multiplier` is used
  float mean;
  int32_t zero_point;
  int32_t sums[2];  // of value - zero point, per term; set only if a weight has zero points
};

// A block of rows, converted for a micro-kernel. Weight-only accuracy takes two int8 terms per value, and the
// micro-kernel sees them as two adjacent rows.
struct PreparedRows {
  uint8_t* values;
  int64_t row_stride;  // between terms
  DType dtype;
  int64_t term_count;
  RowParameters* parameters;
  bool has_sums;
  int64_t first_row, row_count;
  float preferred_rms = 0;  // see MicroKernel
  // For an expert: the output row of each row in the block, and ExpertSelection::rows_per_input.
  const int64_t* output_rows = nullptr;
  int64_t rows_per_input = 1;
};

QLX_INLINE int64_t get_output_row(const PreparedRows& rows, int64_t row) {
  return rows.output_rows ? rows.output_rows[row] : rows.first_row + row;
}

// A layer's per-channel parameters for one chunk of channels.
constexpr int64_t kMaxChunkColumns = 512;

struct alignas(64) ColumnParameters {
  float scales[kMaxChunkColumns], biases[kMaxChunkColumns];
  int32_t sums[kMaxChunkColumns], zero_points[kMaxChunkColumns];
  int32_t offsets[kMaxChunkColumns];  // sums * the activation zero point, if all rows share one
  int64_t first_channel;
  bool has_row_corrections;
};

// The result of a tile, before the epilogue.
struct Products {
  int32_t* values;
  int64_t row, row_count;        // within the PreparedRows
  int64_t column, column_count;  // within the ColumnParameters
  float* gate;                   // written by a layer without an output, and a factor of the next; or null
};

// Up to kMaxSpanLength elements along an ElementwiseProblem's last dimension, from these offsets.
constexpr int64_t kMaxSpanLength = 4096;

struct ElementwiseSpan {
  int64_t count;
  int64_t src, dst, gradient, src_scale, src_zero_point, dst_scale, dst_zero_point;
  const void* staged_src;  // the source elements, if they were already made contiguous
};

// One row of a weight as the portable tensors hold it. Without zero points, they are 0.
struct WeightRow {
  const uint8_t* values;
  const float *scales, *zero_points;
};

// Each `buffer` is private to the thread, and holds get_padded_depth() floats unless a comment says otherwise.
struct Loops {
  void (*prepare_rows)(const Activations&, const PreparedRows&, int64_t begin, int64_t end, float* buffer,
                       bool write_norm);
  void (*load_column_parameters)(const Activations&, const PreparedRows&, const Layer&, int64_t first_channel,
                                 int64_t channel_count, ColumnParameters&);
  void (*apply_epilogue)(const Layer&, const PreparedRows&, const ColumnParameters&, const Products&);
  void (*quantize_rows)(const RowQuantizationProblem&, int64_t begin, int64_t end, float* buffer);
  void (*decode_embedding_row)(const EmbeddingProblem&, const WeightRow&, int64_t index, void* out, float* buffer);
  void (*run_elementwise)(const ElementwiseProblem&, const ElementwiseSpan&);
  // to[c * to_stride + r] = from[r * from_stride + c], in elements of `bytes`
  void (*transpose)(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns,
                    int64_t bytes);
  void (*run_microscaling)(const MicroscalingProblem&, int64_t begin, int64_t end);
  void (*encode_floats)(const float* from, int64_t count, void* to, DType);
  void (*run_row_program)(const RowProgramProblem&, int64_t begin, int64_t end);
  // `buffer` holds get_attention_buffer_size() floats.
  void (*attend_query_block)(const AttentionProblem&, QueryBlock, float* buffer);
  void (*attend_key_partition)(const AttentionProblem&, const KeyPartition&, float* buffer);
  void (*merge_key_partitions)(const AttentionProblem&, int64_t batch, int64_t key_head, const float* partials,
                               int64_t partition_count);
  MicroKernel fp8;
};

}  // namespace qlx::cpu
