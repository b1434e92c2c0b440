// Divides attention among threads.
#include <atomic>

#include "cpu/backend.h"
#include "cpu/scratch.h"

namespace qlx::cpu {
namespace {

// Up to this many queries leave vectors across queries mostly empty.
constexpr int64_t kMaxDecodingQueries = 3;
// Fixed, so that results do not depend on the thread count.
constexpr int64_t kKeysPerPartition = 128;

// Masks make work items unequal, so each thread claims the next few when it is free.
template <class Body>
void for_each_work_item(const AttentionProblem& p, const Threads& threads, int64_t item_count, int64_t min_claim,
                        Body body) {
  constexpr double kProductsPerThread = 1 << 14;
  const double products =
      static_cast<double>(p.batch_size * p.head_count * p.query_count) * p.key_count * (p.depth + p.value_depth);
  const auto task_count =
      static_cast<int64_t>(clamp<double>(products / kProductsPerThread, 1, minimum(threads.count, item_count)));
  const int64_t claim_size =
      clamp(item_count / task_count, int64_t{1}, maximum(item_count / task_count / 8, min_claim));
  std::atomic<int64_t> next = 0;
  for_each_task(threads, task_count, [&](int64_t) {
    for (int64_t begin; (begin = next.fetch_add(claim_size, std::memory_order_relaxed)) < item_count;) {
      for (int64_t index = begin; index < minimum(begin + claim_size, item_count); ++index) body(index);
    }
  });
}

void append_to_cache(const AttentionProblem& p, const Loops& loops, const Threads& threads) {
  const int64_t first_position = p.key_count - p.query_count;
  for_each_range(threads, p.batch_size * p.query_count, p.key_head_count * p.depth, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t batch = row / p.query_count, token = row % p.query_count;
      for (int64_t head = 0; head < p.key_head_count; ++head) {
        loops.encode_floats(static_cast<const float*>(get_address(p.new_key, batch, head, token)), p.depth,
                            get_address(p.key, batch, head, first_position + token), p.key.dtype);
        loops.encode_floats(static_cast<const float*>(get_address(p.new_value, batch, head, token)), p.value_depth,
                            get_address(p.value, batch, head, first_position + token), p.value.dtype);
      }
    }
  });
}

void run_by_query_blocks(const AttentionProblem& p, const Loops& loops, const Threads& threads) {
  const int64_t blocks_per_head = ceil_div(p.query_count, kQueryBlock);
  for_each_work_item(p, threads, p.batch_size * p.head_count * blocks_per_head, 1, [&](int64_t index) {
    const int64_t first = index % blocks_per_head * kQueryBlock, flat_head = index / blocks_per_head;
    loops.attend_query_block(
        p, {flat_head / p.head_count, flat_head % p.head_count, first, minimum(kQueryBlock, p.query_count - first)},
        get_scratch<float>(Scratch::FloatRow, get_attention_buffer_size(p, kQueryBlock)));
  });
}

void run_by_key_partitions(const AttentionProblem& p, const Loops& loops, const Threads& threads) {
  const int64_t partition_count = ceil_div(maximum<int64_t>(p.key_count, 1), kKeysPerPartition),
                key_head_total = p.batch_size * p.key_head_count, query_rows = get_group_size(p) * p.query_count,
                partition_stride = query_rows * get_partial_stride(p);
  float* partials = get_scratch<float>(Scratch::Rows, key_head_total * partition_count * partition_stride);
  // A partition prefetches the start of the next one, so one thread should take both.
  for_each_work_item(p, threads, key_head_total * partition_count, 4, [&](int64_t index) {
    const int64_t first = index % partition_count * kKeysPerPartition, flat_head = index / partition_count;
    loops.attend_key_partition(p,
                               {flat_head / p.key_head_count,
                                flat_head % p.key_head_count,
                                {first, minimum(first + kKeysPerPartition, p.key_count)},
                                partials + index * partition_stride},
                               get_scratch<float>(Scratch::FloatRow, get_attention_buffer_size(p, query_rows)));
  });
  for_each_range(threads, key_head_total, partition_count * partition_stride, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      loops.merge_key_partitions(p, index / p.key_head_count, index % p.key_head_count,
                                 partials + index * partition_count * partition_stride, partition_count);
    }
  });
}

}  // namespace

void CpuBackend::run(const AttentionProblem& p) {
  if (p.new_key.data) append_to_cache(p, kernel_.loops, threads_);
  (p.query_count <= kMaxDecodingQueries ? run_by_key_partitions : run_by_query_blocks)(p, kernel_.loops, threads_);
}

}  // namespace qlx::cpu
