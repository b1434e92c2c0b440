#include "cpu/thread_team.h"

#include <atomic>
#include <exception>
#include <thread>

#include "cpu/tile.h"

namespace qlx::cpu {
namespace {

using TaskBody = void (*)(int64_t, int64_t, void*);

// Yields once the wait is longer than any step, in case the thread that it waits for has no core.
template <class Condition>
void spin_until(Condition is_ready) {
  constexpr int kMaxSpinCount = 2000;
  for (int spin_count = 0; !is_ready();) {
    if (spin_count++ >= kMaxSpinCount) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// Tasks are claimed, not assigned, so the leader never waits for a thread that has not started one.
class Team {
 public:
  void run_tasks(int64_t task_count, TaskBody body, void* context) {
    body_ = body;
    context_ = context;
    unfinished_count_.store(task_count - 1, std::memory_order_relaxed);
    unclaimed_count_.store(task_count - 1, std::memory_order_release);
    body(0, 1, context);
    run_unclaimed_tasks();
    spin_until([&] { return unfinished_count_.load(std::memory_order_acquire) == 0; });
  }

  void serve() {
    do {
      spin_until([&] { return unclaimed_count_.load(std::memory_order_relaxed) != 0; });
    } while (run_unclaimed_tasks() != kStopped);
  }

  void stop() { unclaimed_count_.store(kStopped, std::memory_order_release); }

 private:
  static constexpr int64_t kStopped = -1;

  // Returns 0 or kStopped.
  int64_t run_unclaimed_tasks() {
    int64_t task = unclaimed_count_.load(std::memory_order_relaxed);
    while (task > 0) {
      if (!unclaimed_count_.compare_exchange_weak(task, task - 1, std::memory_order_acquire)) continue;
      body_(task, task + 1, context_);
      unfinished_count_.fetch_sub(1, std::memory_order_release);
      task = unclaimed_count_.load(std::memory_order_relaxed);
    }
    return task;
  }

  alignas(kCacheLine) std::atomic<int64_t> unclaimed_count_ = 0;
  TaskBody body_ = nullptr;
  void* context_ = nullptr;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_count_ = 0;
};

thread_local Team* led_team = nullptr;

}  // namespace

void run_in_thread_team(const Threads& threads, const std::function<void(const Threads&)>& body) {
  Team team;
  std::exception_ptr error;
  // If the region has fewer threads than tasks, task 0 still runs first on its thread.
  for_each_task(threads, threads.count, [&](int64_t task) {
    if (task > 0) return team.serve();
    led_team = &team;
    try {
      body({threads.count,
            [](int64_t task_count, TaskBody run, void* context) { led_team->run_tasks(task_count, run, context); }});
    } catch (...) {
      error = std::current_exception();
    }
    team.stop();
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace qlx::cpu
