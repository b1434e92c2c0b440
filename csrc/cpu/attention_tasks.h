// The units of work into which an AttentionProblem is divided.
#pragma once

#include "core/attention_problem.h"
#include "cpu/threads.h"

namespace qlx::cpu {

constexpr int64_t kQueryBlock = 64, kKeyBlock = 64, kMaxVectorLanes = 16;

// For many queries: up to kQueryBlock of one head, against all keys.
struct QueryBlock {
  int64_t batch, head, first, count;
};

// For few queries: all those that share one key head, against a range of keys.
// For each head and query, `partials` receives the largest score, the sum of weights and the weighted sum of values.
struct KeyPartition {
  int64_t batch, key_head;
  Range keys;
  float* partials;
};

QLX_INLINE int64_t get_group_size(const AttentionProblem& p) { return p.head_count / p.key_head_count; }
QLX_INLINE int64_t get_partial_stride(const AttentionProblem& p) {
  return round_up(p.value_depth, kMaxVectorLanes) + 2;
}

// In floats, for either kind of task.
QLX_INLINE int64_t get_attention_buffer_size(const AttentionProblem& p, int64_t query_rows) {
  return (query_rows + kKeyBlock) *
         (round_up(p.depth, kMaxVectorLanes) + round_up(p.value_depth, kMaxVectorLanes) + kKeyBlock);
}

}  // namespace qlx::cpu
