// The per-token arithmetic between an execution plan's linear layers: norms, rotary embeddings, routers and residuals.
// Each token has one row of float32 values, and instructions address its columns.
#pragma once

#include "core/functions.h"
#include "core/operands.h"

namespace qlx {

// Python passes these as numbers, which plans/instructions.py lists in the same order.
enum class RowOperation : int32_t {
  Load,
  Store,
  Function,
  Mean,
  Product,
  TopK,
  Copy,
  Add,
  Subtract,
  Multiply,
  Divide,
  Count
};

// Element i is row[target + i] = row[left + i * left_stride] (operation) row[right + i * right_stride].
struct Segment {
  int32_t target, count, left, left_stride, right, right_stride;
};

// Load:     row[target, +count) = tensors[tensor], if that has data
// Store:    tensors[tensor] = row[source, +count), if that has data
// Function: row[target, +count) = function(row[source, +count))
// Mean:     row[target + i] = the mean of row[source + i * group_size, +group_size), for i < count
// Product:  row[target, +count) = tensors[tensor], a [count, group_size] matrix, times row[source, +group_size)
// TopK:     row[target, +2 * count) = the largest of row[source, +group_size) in descending order, then their indices
// others:   segments[source, +count)
struct RowInstruction {
  RowOperation operation;
  int32_t target, source, count, group_size, tensor;
  Function function;
};

// [batch, token, adjacent values]. A weight has strides of 0.
struct TokenTensor {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t batch_stride = 0, token_stride = 0;
};

constexpr int kMaxRowProgramTensors = 8;

struct RowProgramProblem {
  float* rows = nullptr;
  int64_t row_stride = 0, batch_size = 0, token_count = 0;
  const RowInstruction* instructions = nullptr;
  const Segment* segments = nullptr;
  int64_t instruction_count = 0;
  int64_t element_count = 0;  // written per row, as a measure of the work
  TokenTensor tensors[kMaxRowProgramTensors];
};

QLX_INLINE void* get_address(const TokenTensor& t, int64_t batch, int64_t token) {
  return advance(t.data, t.dtype, batch * t.batch_stride + token * t.token_stride);
}

// The part of a TopK instruction for one source value. NaN is the largest, and ties go to the lower index.
QLX_INLINE void place_by_rank(const RowInstruction& in, float* row, int32_t index) {
  const float* values = row + in.source;
  const auto get_key = [&](int32_t i) QLX_LAMBDA {
    const int32_t magnitude = get_magnitude_bits(values[i]);
    return values[i] < 0 ? -magnitude : magnitude;
  };
  const int32_t key = get_key(index);
  int32_t rank = 0;
  for (int32_t i = 0; i < in.group_size; ++i) rank += (get_key(i) > key) | ((get_key(i) == key) & (i < index));
  if (rank >= in.count) return;
  row[in.target + rank] = values[index];
  row[in.target + in.count + rank] = static_cast<float>(index);
}

// Calls `visit` with the operation of a segment instruction as a callable.
template <class Visitor>
QLX_INLINE void visit_segment_operation(RowOperation operation, Visitor visit) {
  switch (operation) {
    case RowOperation::Add:
      return visit([](float a, float b) QLX_LAMBDA { return a + b; });
    case RowOperation::Subtract:
      return visit([](float a, float b) QLX_LAMBDA { return a - b; });
    case RowOperation::Multiply:
      return visit([](float a, float b) QLX_LAMBDA { return a * b; });
    case RowOperation::Divide:
      return visit([](float a, float b) QLX_LAMBDA { return a / b; });
    default:
      return visit([](float a, float) QLX_LAMBDA { return a; });
  }
}

}  // namespace qlx
