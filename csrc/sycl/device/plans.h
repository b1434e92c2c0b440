// The steps of an execution plan other than its linear layers.
#pragma once

#include "sycl/device/chunks.h"

namespace qlx::xpu {

// With masks, because the compiler turns comparisons back into an index, which needs a private copy of the array.
QLX_INLINE TokenTensor select_tensor(const RowProgramProblem& p, int32_t index) {
  int64_t address = 0, dtype = 0, batch_stride = 0, token_stride = 0;
  QLX_FOR_EACH(i, kMaxRowProgramTensors) {
    const int64_t mask = -((int64_t{1} << index >> i) & 1);
    address |= mask & reinterpret_cast<int64_t>(p.tensors[i].data);
    dtype |= mask & static_cast<int64_t>(p.tensors[i].dtype);
    batch_stride |= mask & p.tensors[i].batch_stride;
    token_stride |= mask & p.tensors[i].token_stride;
  }
  using GlobalPointer = __attribute__((opencl_global)) char*;
  return {reinterpret_cast<GlobalPointer>(address), static_cast<DType>(dtype), batch_stride, token_stride};
}

// Converts `count` adjacent values with the whole work-group.
QLX_INLINE void convert_values(const void* from, DType from_dtype, void* to, DType to_dtype, int32_t count) {
  const int32_t step = get_item().get_local_range(0) * kChunkSize;
  for (int32_t i = get_item().get_local_id(0) * kChunkSize; i < count; i += step)
    store({to, to_dtype, i, 1, count - i}, load({from, from_dtype, i, 1, count - i}));
}

// A work-group interprets the program for one token.
class RowInterpreter {
 public:
  QLX_LAMBDA explicit RowInterpreter(const RowProgramProblem& p)
      : p_(p),
        batch_(static_cast<uint32_t>(get_item().get_group(0)) / static_cast<uint32_t>(p.token_count)),
        token_(get_item().get_group(0) - batch_ * p.token_count),
        row_(p.rows + get_item().get_group(0) * p.row_stride) {}

  QLX_LAMBDA void run() const {
    for (int32_t i = 0; i < p_.instruction_count; ++i) {
      const RowInstruction in = p_.instructions[i];
      if (in.operation <= RowOperation::Store) run_transfer(in);
      if (in.operation == RowOperation::Function) run_function(in);
      if (in.operation == RowOperation::Mean) run_mean(in);
      if (in.operation == RowOperation::Product) run_product(in);
      if (in.operation == RowOperation::TopK) run_top_k(in);
      if (in.operation >= RowOperation::Copy) run_segments(in);
      sycl::group_barrier(get_item().get_group());
    }
  }

 private:
  QLX_LAMBDA void run_transfer(const RowInstruction& in) const {
    const bool is_load = in.operation == RowOperation::Load;
    const TokenTensor tensor = select_tensor(p_, in.tensor);
    if (!tensor.data) return;
    void* address = get_address(tensor, batch_, token_);
    convert_values(is_load ? address : row_ + in.source, is_load ? tensor.dtype : DType::F32,
                   is_load ? row_ + in.target : address, is_load ? DType::F32 : tensor.dtype, in.count);
  }

  QLX_LAMBDA void run_function(const RowInstruction& in) const {
    for (int32_t i = get_item().get_local_id(0); i < in.count; i += kWorkGroupSize) {
      float value = row_[in.source + i];
      visit_function(in.function, [&](auto function) QLX_LAMBDA { value = function(value); });
      row_[in.target + i] = value;
    }
  }

  QLX_LAMBDA void run_mean(const RowInstruction& in) const {
    for (int32_t group = 0; group < in.count; ++group) {
      const float* values = row_ + in.source + group * in.group_size;
      float sum = 0;
      for (int32_t i = get_item().get_local_id(0); i < in.group_size; i += kWorkGroupSize) sum += values[i];
      sum = sum_over_work_group(sum);
      if (get_item().get_local_id(0) == 0) row_[in.target + group] = sum / static_cast<float>(in.group_size);
    }
  }

  QLX_LAMBDA void run_product(const RowInstruction& in) const {
    const TokenTensor matrix = select_tensor(p_, in.tensor);
    for (int32_t output = 0; output < in.count; ++output) {
      float sum = 0;
      for (int32_t i = get_item().get_local_id(0); i < in.group_size; i += kWorkGroupSize)
        sum = mul_add(read(matrix.data, matrix.dtype, int64_t{output} * in.group_size + i), row_[in.source + i], sum);
      sum = sum_over_work_group(sum);
      if (get_item().get_local_id(0) == 0) row_[in.target + output] = sum;
    }
  }

  QLX_LAMBDA void run_top_k(const RowInstruction& in) const {
    for (int32_t i = get_item().get_local_id(0); i < in.group_size; i += kWorkGroupSize) place_by_rank(in, row_, i);
  }

  // Where there are several segments, as with one for each head, each sub-group takes its own.
  QLX_LAMBDA void run_segments(const RowInstruction& in) const {
    const int32_t width = in.count > 2 ? kSubGroupSize : kWorkGroupSize, id = get_item().get_local_id(0);
    for (int32_t index = id / width; index < in.count; index += kWorkGroupSize / width) {
      const Segment s = p_.segments[in.source + index];
      for (int32_t i = id % width; i < s.count; i += width) {
        const float left = row_[s.left + i * s.left_stride], right = row_[s.right + i * s.right_stride];
        visit_segment_operation(in.operation,
                                [&](auto operation) QLX_LAMBDA { row_[s.target + i] = operation(left, right); });
      }
    }
  }

  const RowProgramProblem& p_;
  const int64_t batch_, token_;
  float* const row_;
};

// The batch, head and position of this work-group, whose number counts positions fastest.
struct HeadPosition {
  uint32_t batch, head, position;
};

QLX_INLINE HeadPosition get_head_position(uint32_t head_count, uint32_t position_count) {
  const uint32_t index = get_item().get_group(0), flat_head = index / position_count;
  return {flat_head / head_count, flat_head % head_count, index % position_count};
}

QLX_INLINE void append_to_cache(const AttentionProblem& p) {
  const auto [batch, head, token] = get_head_position(p.key_head_count, p.query_count);
  const int64_t position = p.key_count - p.query_count + token;
  convert_values(get_address(p.new_key, batch, head, token), DType::F32, get_address(p.key, batch, head, position),
                 p.key.dtype, p.depth);
  convert_values(get_address(p.new_value, batch, head, token), DType::F32, get_address(p.value, batch, head, position),
                 p.value.dtype, p.value_depth);
}

QLX_INLINE float read_mask(const AttentionMask& mask, HeadPosition query, int64_t position) {
  if (!mask.data) return 0.f;
  const void* row = get_address(mask, query.batch, query.head, query.position);
  return to_mask_bias(read(row, mask.dtype, position * mask.key_stride), mask.dtype);
}

QLX_INLINE float compute_score(const AttentionProblem& p, HeadPosition query, int64_t key_head, int64_t position) {
  const void* query_values = get_address(p.query, query.batch, query.head, query.position);
  const void* key_values = get_address(p.key, query.batch, key_head, position);
  const int32_t depth = p.depth;
  Chunk sums = 0;
  for (int32_t d = 0; d < depth; d += kChunkSize)
    sums += load({query_values, DType::F32, d, 1, depth - d}) * load({key_values, p.key.dtype, d, 1, depth - d});
  float score = sum_chunk(sums) * p.scale;
  if (p.soft_cap != 0) score = apply_soft_cap(score, p.soft_cap);
  return score + read_mask(p.bias, query, position) + read_mask(p.mask, query, position);
}

// A work-group attends for one query, to a block of keys at a time. A work-item scores one key of the block, and then
// sums some of the value columns. `buffer` has kAttentionBlockSize + value_depth floats.
QLX_INLINE void attend_query(const AttentionProblem& p, float* buffer) {
  const HeadPosition query = get_head_position(p.head_count, p.query_count);
  const int32_t id = get_item().get_local_id(0), value_depth = p.value_depth;
  const int64_t key_head = query.head / (static_cast<uint32_t>(p.head_count) / static_cast<uint32_t>(p.key_head_count));
  const int64_t visible_count = p.is_causal ? minimum<int64_t>(query.position + 1, p.key_count) : p.key_count;
  float *weights = buffer, *sums = buffer + kAttentionBlockSize, largest = -kInfinity, total = 0;
  for (int32_t d = id; d < value_depth; d += kAttentionBlockSize) sums[d] = 0;

  for (int64_t first = 0; first < visible_count; first += kAttentionBlockSize) {
    const int32_t key_count = minimum<int64_t>(kAttentionBlockSize, visible_count - first);
    const float score = id < key_count ? compute_score(p, query, key_head, first + id) : -kInfinity;
    const float previous = largest;
    largest = maximum(largest, sycl::reduce_over_group(get_item().get_group(), score, sycl::maximum<float>()));
    const float shift = get_finite_maximum(largest), rescale = compute_softmax_weight(previous - shift);
    weights[id] = compute_softmax_weight(score - shift);
    total = total * rescale + sum_over_work_group(weights[id]);
    sycl::group_barrier(get_item().get_group());
    const void* values = get_address(p.value, query.batch, key_head, first);
    for (int32_t d = id; d < value_depth; d += kAttentionBlockSize) {
      float sum = sums[d] * rescale;
      for (int32_t j = 0; j < key_count; ++j)
        sum = mul_add(weights[j], read(values, p.value.dtype, j * p.value.position_stride + d), sum);
      sums[d] = sum;
    }
    sycl::group_barrier(get_item().get_group());
  }
  const float normalizer = get_softmax_normalizer(p, query.head, largest, total);
  auto* out = static_cast<float*>(get_address(p.out, query.batch, query.head, query.position));
  for (int32_t d = id; d < value_depth; d += kAttentionBlockSize) out[d] = sums[d] * normalizer;
}

}  // namespace qlx::xpu
