// The operations that a back end runs. Every problem is already checked and is not empty.
#pragma once

#include "core/functions.h"
#include "core/operands.h"
#include "core/weight_layouts.h"

namespace qlx {

enum class NormKind : int32_t { None, Layer, Rms };

struct Norm {
  NormKind kind = NormKind::None;
  StridedOperand weight = make_scalar_operand(1), bias;
  float epsilon = 0;
  Matrix out;  // also receives the normalized rows, if it has data
};

// The prologue. A float row is normalized, centered, multiplied by `factors`, rotated and quantized, in that order.
// An 8-bit row is used as it is.
struct Activations {
  Matrix x;
  int64_t row_count = 0, depth = 0;
  Norm norm;
  bool rotate = false;
  bool dynamic = false;  // each row gets a symmetric scale from its own range
  DType quantized = DType::I8;
  StridedOperand scale, zero_point;
  float inverse_scale = 0;         // of a scale that is a number, taken before it was rounded to float32
  const float* factors = nullptr;  // [depth]
  bool remove_mean = false;        // weighted by factors^2; set exactly if the layers have row_sums
  bool weight_only = false;        // the input must keep the accuracy of bfloat16; always set for fp8 weights
  bool allows_headroom = false;    // a dynamic scale may exceed max / 127, where that is faster; see MicroKernel
  int32_t block_size = 0;          // get_activation_block_size(), which all layers agree on
};

struct Weight {
  const int8_t* data = nullptr;
  Layout layout = Layout::Plain;
  int64_t channel_count = 0, depth = 0;
  int64_t channel_stride = 0, depth_stride = 1;  // in bytes; unused by Layout::Panels
  WeightFormat format;
  int64_t expert_count = 1, expert_stride = 0;  // in bytes
};

QLX_INLINE PackedOffsets get_packed_offsets(const Weight& weight) {
  return get_packed_offsets(weight.layout, weight.format, weight.channel_count, weight.depth);
}

// int32 or int64 values, or the float32 ones of an execution plan.
struct Indices {
  const void* data = nullptr;
  bool is_int64 = false;
  int64_t stride = 1;
  bool is_float = false;
};

QLX_INLINE int64_t read_index(const Indices& indices, int64_t position) {
  const int64_t offset = position * indices.stride;
  if (indices.is_float) {
    const float value = static_cast<const float*>(indices.data)[offset];
    return value >= 0 && value < 0x1p24f ? static_cast<int32_t>(value) : -1;
  }
  return indices.is_int64 ? static_cast<const int64_t*>(indices.data)[offset]
                          : static_cast<const int32_t*>(indices.data)[offset];
}

// scale * (values - zero_point), broadcast over the output.
struct Addend {
  Shape rows;
  View values;
  int64_t column_stride = 0;
  float scale = 1, zero_point = 0;
};

// out = gate * post_op(input weight^T + mean * row_sums + bias + other)
struct Layer {
  Weight weight;
  // With per-channel formats, `scale` and `zero_point` are those of the channels, inside the packed weight or not.
  // With groups they are unset, and get_packed_offsets() locates them.
  StridedOperand scale, zero_point, bias;
  Addend other;
  Function post_op;
  Matrix out;
  float out_inverse_scale = 1;
  int32_t out_zero_point = 0;
  const float* row_sums = nullptr;  // [channel_count]
  const float* gate = nullptr;      // contiguous, like the output; from an earlier problem with another prologue
};

// Output row r is computed with expert indices[r], or is zero if there is no such expert.
struct ExpertSelection {
  Indices indices;             // without data, the problem is dense
  int64_t row_count = 0;       // of the output
  int64_t rows_per_input = 1;  // output row r reads input row r / rows_per_input
};

// The layer of one expert. The stack's bias and row_sums are contiguous [expert_count, channel_count].
QLX_INLINE Layer select_expert(Layer layer, int64_t expert) {
  const int64_t bytes = expert * layer.weight.expert_stride, channels = expert * layer.weight.channel_count;
  layer.weight.data += bytes;
  if (layer.scale.data) layer.scale.data = advance(layer.scale.data, DType::U8, bytes);
  if (layer.zero_point.data) layer.zero_point.data = advance(layer.zero_point.data, DType::U8, bytes);
  if (layer.bias.data) layer.bias.data = advance(layer.bias.data, layer.bias.dtype, channels);
  if (layer.row_sums) layer.row_sums += channels;
  return layer;
}

// Layers that share one input. If gated there are two, and only the second has an output: the
// product of their results. With experts there is one, without `other`, `post_op` or `gate`.
struct LinearProblem {
  Activations input;
  const Layer* layers = nullptr;
  int64_t layer_count = 0;
  bool gated = false;
  ExpertSelection experts;
};

// Converts between a packed weight and rows [first_row, first_row + row_count) of each of its experts, as contiguous
// portable tensors: values [E, rows, get_value_bytes(K)], scales and zero points [E, rows, G].
// Packing takes all rows, and writes every byte of `weight`, padding as zeros.
struct PackingProblem {
  bool to_packed = false;
  Weight weight;
  int64_t first_row = 0, row_count = 0;
  void *values = nullptr, *scales = nullptr, *zero_points = nullptr;
};

// out[i] = row indices[i] of the float weight that a linear with this prologue is equivalent to. The index of an
// expert's row is expert * channel_count + channel.
//   w = inverse_rotation(dequantized row);  w *= f;  w += (row_sums[index] - sum(w)) * f^2 / sum(f^2), f = factors
// An index out of range raises on the CPU, and gives zeros on other devices.
struct EmbeddingProblem {
  Weight weight;
  Indices indices;
  int64_t index_count = 0;
  bool rotate = false;
  const float *row_sums = nullptr, *factors = nullptr;
  Matrix out;
};

struct RowQuantizationProblem {
  Activations input;
  Matrix out;
  float* scales = nullptr;
};

// A scale or zero point of an ElementwiseProblem.
struct Parameter {
  View view;  // without data, `number` stands for every element
  double number = 0;
};

QLX_INLINE bool equals(const Parameter& parameter, double value) {
  return !parameter.view.data && parameter.number == value;
}

// PyTorch's type promotion, which quantize and dequantize follow on the CPU.
enum class Precision : int32_t { Single, ExactDifference, Double };

// Each conversion and elementwise operator is a case of
//   v = (src - src_zero_point) * src_scale + sum_scale * dst
//   v = function_scale * function(v), or gradient * function_scale * function'(v)
//   dst = saturate(round(v * (1 / dst_scale)) + dst_zero_point)
struct ElementwiseProblem {
  Shape shape;
  View src, dst, gradient;
  Parameter src_scale{{}, 1}, src_zero_point, dst_scale{{}, 1}, dst_zero_point;
  float sum_scale = 0, function_scale = 1;
  bool round_last = false;  // add the zero point before rounding, as oneDNN's reorder does
  Function function;
  IntegerRange range{};
  Precision precision = Precision::Single;
  bool stochastic = false;  // dst is contiguous, so an element's offset there is its position
  uint64_t seed = 0;
};

QLX_INLINE bool has_function(const ElementwiseProblem& p) {
  return p.function.kind != FunctionKind::None || p.function_scale != 1 || p.gradient.data;
}

QLX_INLINE bool has_parameters(const ElementwiseProblem& p) {
  return !(equals(p.src_scale, 1) && equals(p.src_zero_point, 0) && equals(p.dst_scale, 1) &&
           equals(p.dst_zero_point, 0) && p.sum_scale == 0);
}

QLX_INLINE bool is_copy(const ElementwiseProblem& p) {
  return p.src.dtype == p.dst.dtype && !has_function(p) && !has_parameters(p);
}

// dst[i] = src[indices[i]], for contiguous rows.
struct PermutationProblem {
  const char* src = nullptr;
  char* dst = nullptr;
  int64_t row_count = 0, row_bytes = 0, src_row_stride = 0;
  Indices indices;
};

// All three operands are contiguous.
struct MicroscalingProblem {
  bool to_narrow = false;
  int64_t block_count = 0;
  void* wide = nullptr;
  DType wide_dtype = DType::F32, narrow_dtype = DType::E4M3;
  uint8_t *narrow = nullptr, *scales = nullptr;
};

}  // namespace qlx
