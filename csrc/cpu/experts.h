// A LinearProblem with experts as independent work items, each one expert's rows by a range of its columns.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/linear_steps.h"

namespace qlx::cpu {

class ExpertSchedule {
 public:
  // Sorts the rows by expert, and zeroes the output rows that have none. `problem` outlives this object.
  ExpertSchedule(const LinearProblem& problem, const Kernel& kernel, int64_t thread_count);

  int64_t get_task_count() const { return task_count_; }
  // Runs items until none is left. Any number of threads may call it at once.
  void run_items();

 private:
  struct RowBlock {
    int64_t expert, first, count;  // within sorted_rows_
  };

  const LinearProblem& problem_;
  const Kernel& kernel_;
  std::vector<int64_t> sorted_rows_;
  std::vector<RowBlock> blocks_;
  int64_t task_count_, column_parts_, chunk_columns_;
  std::atomic<int64_t> next_item_ = 0;
};

}  // namespace qlx::cpu
