// Interprets a row program one token at a time, so that its intermediate values stay in L1.
#pragma once

#include "cpu/loops/vectors.h"

namespace qlx::cpu {
namespace {

void encode_floats(const float* from, int64_t count, void* to, DType dtype) { encode(from, count, to, dtype, 1.f, {}); }

template <class Operation>
QLX_INLINE void run_segment(const Segment s, float* row, Operation operation) {
  float* __restrict target = row + s.target;
  const float *left = row + s.left, *right = row + s.right;
  if (s.left_stride == 1 && s.right_stride == 1) {
    for (int32_t i = 0; i < s.count; ++i) target[i] = operation(left[i], right[i]);
  } else if (s.left_stride == 1 && s.right_stride == 0) {
    for (int32_t i = 0; i < s.count; ++i) target[i] = operation(left[i], *right);
  } else {
    for (int64_t i = 0; i < s.count; ++i) target[i] = operation(left[i * s.left_stride], right[i * s.right_stride]);
  }
}

void multiply_by_matrix(const RowInstruction& in, const TokenTensor& matrix, float* row) {
  for (int64_t i = 0; i < in.count; ++i) {
    float sum = 0, buffer[kMaxSpanLength];
    for (int64_t k = 0; k < in.group_size; k += kMaxSpanLength) {
      const int64_t count = minimum(kMaxSpanLength, in.group_size - k);
      const void* weights = advance(matrix.data, matrix.dtype, i * in.group_size + k);
      sum += dot(view_as_floats(weights, matrix.dtype, 1, count, buffer), row + in.source + k, count);
    }
    row[in.target + i] = sum;
  }
}

void run_instruction(const RowProgramProblem& p, const RowInstruction& in, float* row, int64_t batch, int64_t token) {
  switch (in.operation) {
    case RowOperation::Load:
      if (const TokenTensor& t = p.tensors[in.tensor]; t.data)
        decode<float>(get_address(t, batch, token), t.dtype, 1, in.count, row + in.target);
      return;
    case RowOperation::Store:
      if (const TokenTensor& t = p.tensors[in.tensor]; t.data)
        encode_floats(row + in.source, in.count, get_address(t, batch, token), t.dtype);
      return;
    case RowOperation::Function:
      return apply_function(in.function, 1.f, row + in.source, 0, row + in.target, 0, 1, in.count);
    case RowOperation::Mean:
      for (int64_t i = 0; i < in.count; ++i) {
        row[in.target + i] = sum_terms(row + in.source + i * in.group_size, in.group_size, [](auto x) { return x; }) /
                             static_cast<float>(in.group_size);
      }
      return;
    case RowOperation::Product:
      return multiply_by_matrix(in, p.tensors[in.tensor], row);
    case RowOperation::TopK:
      for (int32_t i = 0; i < in.group_size; ++i) place_by_rank(in, row, i);
      return;
    default:
      return visit_segment_operation(in.operation, [&](auto operation) QLX_LAMBDA {
        for (int32_t i = 0; i < in.count; ++i) run_segment(p.segments[in.source + i], row, operation);
      });
  }
}

void run_row_program(const RowProgramProblem& p, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    const int64_t batch = index / p.token_count, token = index % p.token_count;
    for (int64_t i = 0; i < p.instruction_count; ++i)
      run_instruction(p, p.instructions[i], p.rows + index * p.row_stride, batch, token);
  }
}

}  // namespace
}  // namespace qlx::cpu
