#include "cpu/experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/backend.h"

namespace qlx::cpu {

ExpertSchedule::ExpertSchedule(const LinearProblem& problem, const Kernel& kernel, int64_t thread_count)
    : problem_(problem), kernel_(kernel) {
  const Layer& layer = problem.layers[0];
  const ExpertSelection& selection = problem.experts;
  const int64_t expert_count = layer.weight.expert_count;
  // A counting sort, in which rows without an expert come last. `ends` goes from counts to starts to ends.
  std::vector<int64_t> experts(selection.row_count), ends(expert_count + 1);
  for (int64_t row = 0; row < selection.row_count; ++row) {
    const int64_t expert = read_index(selection.indices, row);
    ++ends[experts[row] = expert >= 0 && expert < expert_count ? expert : expert_count];
    if (experts[row] == expert_count)
      std::memset(get_address(layer.out, row, 0), 0, layer.weight.channel_count * get_element_bytes(layer.out.dtype));
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), int64_t{0});
  sorted_rows_.resize(selection.row_count);
  for (int64_t row = 0; row < selection.row_count; ++row) sorted_rows_[ends[experts[row]]++] = row;

  task_count_ = column_parts_ = chunk_columns_ = 0;
  if (expert_count == 0) return;
  const LinearSteps steps(problem, kernel);
  for (int64_t expert = 0, first = 0; expert < expert_count; first = ends[expert++]) {
    if (first == ends[expert]) continue;
    const Partition partition = steps.choose_partition(ends[expert] - first, 1);
    chunk_columns_ = partition.chunk_columns;
    for (int64_t row = first; row < ends[expert]; row += partition.row_block_size)
      blocks_.push_back({expert, row, minimum(partition.row_block_size, ends[expert] - row)});
  }
  if (blocks_.empty()) return;
  // Large blocks first, and several items per thread, so that the threads finish together.
  std::ranges::sort(blocks_, std::greater{}, &RowBlock::count);
  constexpr int64_t kItemsPerThread = 4, kMinProductsPerThread = 1 << 16;
  const auto block_count = static_cast<int64_t>(blocks_.size());
  const int64_t products_per_row = layer.weight.channel_count * layer.weight.depth;
  task_count_ = clamp<int64_t>(
      minimum<int64_t>(ends[expert_count - 1], 1 << 16) * products_per_row / kMinProductsPerThread, 1, thread_count);
  const int64_t parts_for_largest = ceil_div(kItemsPerThread * task_count_ * blocks_[0].count, ends[expert_count - 1]);
  column_parts_ = task_count_ == 1 ? 1 : minimum(parts_for_largest, ceil_div(steps.get_column_count(), kTileColumns));
  task_count_ = minimum(task_count_, block_count * column_parts_);
}

void ExpertSchedule::run_items() {
  const int64_t item_count = static_cast<int64_t>(blocks_.size()) * column_parts_;
  const RowBlock* prepared_block = nullptr;
  for (int64_t item; (item = next_item_.fetch_add(1, std::memory_order_relaxed)) < item_count;) {
    const RowBlock& block = blocks_[item / column_parts_];
    const Layer layer = select_expert(problem_.layers[0], block.expert);
    const LinearProblem dense{problem_.input, &layer, 1};
    const LinearSteps steps(dense, kernel_);
    PreparedRows rows = steps.allocate_rows(0, block.count);
    rows.output_rows = sorted_rows_.data() + block.first;
    rows.rows_per_input = problem_.experts.rows_per_input;
    if (std::exchange(prepared_block, &block) != &block) steps.prepare_rows(rows, {0, block.count}, false);
    steps.multiply_columns(rows, {0, block.count},
                           partition_range(steps.get_column_count(), kTileColumns, column_parts_, item % column_parts_),
                           chunk_columns_);
  }
}

void CpuBackend::run_experts(const LinearProblem& problem) {
  ExpertSchedule schedule(problem, kernel_, threads_.count);
  if (schedule.get_task_count() > 0)
    for_each_task(threads_, schedule.get_task_count(), [&](int64_t) { schedule.run_items(); });
}

}  // namespace qlx::cpu
