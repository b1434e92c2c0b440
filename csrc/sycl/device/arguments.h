// The argument of each SYCL kernel, which is passed by value. The host and the device compile this same text.
// A kernel indexes the arrays in its argument only with constants; otherwise each work-item would copy it to memory.
#pragma once

#include "core/attention_problem.h"
#include "core/problems.h"
#include "core/row_program.h"

namespace qlx::xpu {

constexpr int kSubGroupSize = 16, kWorkGroupSize = 256, kMaxRowWorkGroupSize = 512;
// A work-item takes this many adjacent values of a row at a time: a chunk.
constexpr int kChunkSize = 8;
// The keys that the attention kernel scores at a time, and its work-group size.
constexpr int kAttentionBlockSize = 128;

// A View or a Parameter, without the double that Arc GPUs lack.
template <int Rank>
struct ElementwiseOperand {
  void* data;
  DType dtype;
  float number;
  int64_t strides[Rank];
};

// Problems of up to this rank need no division to locate an element.
constexpr int kLowRank = 3;
template <int Rank>
constexpr int kElementwiseChunkSize = Rank == kLowRank ? 4 : 2;

// An ElementwiseProblem whose shape is padded with leading ones.
template <int Rank>
struct ElementwiseArguments {
  int64_t sizes[Rank];
  ElementwiseOperand<Rank> src, dst, gradient, src_scale, src_zero_point, dst_zero_point;
  ElementwiseOperand<Rank> dst_scale;  // its `number` is the inverse
  float sum_scale, function_scale;
  Function function;
  IntegerRange range;
  uint64_t seed;
  uint32_t xor_mask;  // applied by a copy
  bool is_copy, round_last, stochastic;
};

// Converts scales, zero points and biases to the contiguous float32 or int32 that oneDNN reads.
struct GatherArguments {
  static constexpr int kCapacity = 6;
  struct {
    StridedOperand src;
    void* dst;
    int64_t count;
    bool to_integers;
  } lists[kCapacity];
};

struct PermutationArguments {
  PermutationProblem problem;
  int32_t word_bytes;  // every row starts and ends on a multiple of it
};

// What the prologue leaves for the matmul, one value per row. Null pointers are neither written nor applied.
//   y = (sum * scales * weight_scale + row_sums) * multipliers + bias
// With mean removal the multiplier is the mean, so that every operand is a broadcast, which oneDNN's post-ops accept.
// Otherwise it is the power of two of split_scale().
struct RowTerms {
  float* scales;  // null if the scale is folded into float values or into block scales
  float* multipliers;
  float* nan_mask;  // NaN where the scale is NaN, and 0 elsewhere
};

struct PrologueArguments {
  Activations input;     // block_size is nonzero only if block_scales is set
  Matrix out;            // of bytes, bfloat16 or float32
  int64_t padded_depth;  // columns of `out` from input.depth up to this receive zeros
  RowTerms terms;
  float* block_scales;  // [row_count, padded_depth / block_size]
  float* row_buffers;   // [row_count, get_row_buffer_size()], if a row exceeds local memory
};

// In floats: whole chunks for whole sub-groups.
QLX_INLINE int64_t get_row_buffer_size(int64_t padded_depth) {
  return round_up(padded_depth, kChunkSize * kSubGroupSize);
}

// A stack of weights in Layout::PaddedRows.
struct PackedWeight {
  const int8_t* values;
  StridedOperand scales, zero_points;  // [G][N]
  int64_t channel_count, row_stride, expert_count, expert_stride;
  int32_t depth;
  WeightFormat format;
};

// A dense matrix in which a stride of 0 broadcasts.
struct BroadcastMatrix {
  const void* data;
  DType dtype;
  int64_t row_stride, column_stride;
};

// The matmul kernel computes one row with each work-group.
constexpr int kChannelsPerSubGroup = 4, kChannelsPerWorkGroup = kChannelsPerSubGroup * kWorkGroupSize / kSubGroupSize;

struct MatmulArguments {
  Matrix x, out;
  RowTerms terms;
  PackedWeight weight;
  ExpertSelection experts;
  StridedOperand bias;
  const float *row_sums, *gate;
  BroadcastMatrix other;
  Function post_op;
  float out_inverse_scale;
  int32_t out_zero_point;
};

struct EmbeddingArguments {
  PackedWeight weight;
  Indices indices;
  const float *row_sums, *factors;
  Matrix out;
  bool rotate;
};

}  // namespace qlx::xpu
