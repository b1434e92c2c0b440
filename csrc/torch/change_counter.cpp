// A callback for CPython's PyDict_AddWatcher. Execution plans watch their modules' dictionaries, so that one read of
// this counter shows that nothing has changed. In Python, a callback would disturb pending exceptions.
#include <atomic>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

std::atomic<int64_t> qlinear_xpu_change_count{0};

int qlinear_xpu_count_change(int /*event*/, void* /*dictionary*/, void* /*key*/, void* /*value*/) {
  qlinear_xpu_change_count.fetch_add(1, std::memory_order_relaxed);
  return 0;
}
}
#pragma GCC visibility pop
