// Schedules a LinearProblem on threads: each quantizes blocks of rows and multiplies them, chunk by chunk.
#include <atomic>
#include <thread>

#include "cpu/backend.h"
#include "cpu/linear_steps.h"
#include "cpu/scratch.h"

namespace qlx::cpu {
namespace {

// A task's last row block and its columns. Cores differ in speed, so a finished task steals chunks from the next one.
struct alignas(kCacheLine) TaskState {
  PreparedRows rows;
  Range row_range, columns;
  std::atomic<bool> is_published = false;
  std::atomic<int64_t> claimed_chunk_count = 0, stolen_chunk_count = 0;
};

class LinearScheduler {
 public:
  LinearScheduler(const LinearProblem& problem, const Kernel& kernel, const Threads& threads)
      : steps_(problem, kernel),
        threads_(threads),
        problem_(problem),
        row_count_(problem.input.row_count),
        partition_(steps_.choose_partition(row_count_, threads.count)),
        task_count_(partition_.row_parts * partition_.column_parts) {}

  void execute() const {
    if (!partition_.shares_rows) {
      TaskState* task_states = create_task_states();
      return for_each_task(threads_, task_count_, [&](int64_t task) { run_task(task_states, task); });
    }
    const int64_t block_size = partition_.row_block_size * partition_.row_parts;
    for (int64_t first = 0; first < row_count_; first += block_size) {
      const int64_t count = minimum(block_size, row_count_ - first);
      const PreparedRows rows = steps_.allocate_rows(first, count);
      TaskState* task_states = create_task_states();
      for_each_task(threads_, task_count_, [&](int64_t task) {
        steps_.prepare_rows(rows, partition_range(count, 1, task_count_, task), true);
      });
      for_each_task(threads_, task_count_,
                    [&](int64_t task) { run_with_work_stealing(task_states, task, rows, get_row_range(count, task)); });
    }
  }

 private:
  Range get_row_range(int64_t row_count, int64_t task) const {
    return partition_range(row_count, kRowGranule, partition_.row_parts, task / partition_.column_parts);
  }
  Range get_column_range(int64_t task) const {
    return partition_range(steps_.get_column_count(), kColumnGranule, partition_.column_parts,
                           task % partition_.column_parts);
  }

  TaskState* create_task_states() const {
    TaskState* task_states = get_scratch<TaskState>(Scratch::TaskStates, task_count_);
    std::uninitialized_default_construct_n(task_states, task_count_);
    return task_states;
  }

  void run_task(TaskState* task_states, int64_t task) const {
    const Range own_rows = get_row_range(row_count_, task);
    prefetch_chunk_parameters(problem_, get_chunk_range(get_column_range(task), partition_.chunk_columns, 0));
    for (int64_t first = own_rows.begin; first < own_rows.end; first += partition_.row_block_size) {
      const Range block{0, minimum(partition_.row_block_size, own_rows.end - first)};
      const PreparedRows rows = steps_.allocate_rows(first, block.end);
      steps_.prepare_rows(rows, block, task % partition_.column_parts == 0);
      if (first + block.end == own_rows.end) return run_with_work_stealing(task_states, task, rows, block);
      steps_.multiply_columns(rows, block, get_column_range(task), partition_.chunk_columns);
    }
  }

  // Only a task's last row block is published, so nothing overwrites its rows while another thread reads them.
  void run_with_work_stealing(TaskState* task_states, int64_t task, const PreparedRows& rows, Range row_range) const {
    TaskState &own_task = task_states[task], &next_task = task_states[(task + 1) % task_count_];
    own_task.rows = rows;
    own_task.row_range = row_range;
    own_task.columns = get_column_range(task);
    own_task.is_published.store(true, std::memory_order_release);
    const int64_t stolen_count = count_chunks(own_task) - multiply_claimed_chunks(own_task, false);
    if (task_count_ > 1 && next_task.is_published.load(std::memory_order_acquire))
      multiply_claimed_chunks(next_task, true);
    while (own_task.stolen_chunk_count.load(std::memory_order_acquire) < stolen_count) std::this_thread::yield();
  }

  int64_t count_chunks(const TaskState& state) const {
    return ceil_div(state.columns.end - state.columns.begin, partition_.chunk_columns);
  }

  // The owner claims chunks from the front, and a stealing thread from the back. Returns how many it computed.
  int64_t multiply_claimed_chunks(TaskState& state, bool is_stealing) const {
    const int64_t chunk_count = count_chunks(state);
    int64_t completed_count = 0;
    steps_.multiply_chunks(
        state.rows, state.row_range,
        [&](int64_t i) {
          return get_chunk_range(state.columns, partition_.chunk_columns, is_stealing ? chunk_count - 1 - i : i);
        },
        [&](int64_t i) {
          completed_count = i;
          if (is_stealing) state.stolen_chunk_count.store(i, std::memory_order_release);
          return state.claimed_chunk_count.fetch_add(1, std::memory_order_relaxed) < chunk_count;
        });
    return completed_count;
  }

  const LinearSteps steps_;
  const Threads& threads_;
  const LinearProblem& problem_;
  const int64_t row_count_;
  const Partition partition_;
  const int64_t task_count_;
};

}  // namespace

void CpuBackend::run(const LinearProblem& problem) {
  if (problem.experts.indices.data) return run_experts(problem);
  if (problem.layers[0].weight.layout == Layout::Plain) return run_unpacked(problem);
  LinearScheduler(problem, kernel_, threads_).execute();
}

// Packs a slice of channels at a time, so that no call allocates a copy of the weight.
void CpuBackend::run_unpacked(const LinearProblem& problem) {
  constexpr int64_t kSliceBytes = 1 << 20;
  const Layer& layer = problem.layers[0];
  const int64_t depth = layer.weight.depth,
                slice_channels = round_up(kSliceBytes / (depth + kDepthBlock), kTileColumns);
  for (int64_t first = 0; first < layer.weight.channel_count; first += slice_channels) {
    Layer part = layer;
    part.weight.data += first * layer.weight.channel_stride;
    part.weight.channel_count = minimum(slice_channels, layer.weight.channel_count - first);
    const int64_t bytes = get_panels_layout_bytes(part.weight.channel_count, depth);
    auto* packed = get_scratch<int8_t>(Scratch::Weights, bytes);
    pack(part.weight, packed, bytes);
    part.weight.data = packed;
    part.weight.layout = Layout::Panels;
    for (StridedOperand* values : {&part.scale, &part.zero_point, &part.bias}) {
      if (values->data) values->data = advance(values->data, values->dtype, first * values->stride);
    }
    View& other = part.other.values;
    if (other.data) other.data = advance(other.data, other.dtype, first * part.other.column_stride);
    part.out.data = get_address(layer.out, 0, first);
    run(LinearProblem{problem.input, &part, 1});
  }
}

}  // namespace qlx::cpu
