// The threads that the CPU back end runs on: torch's in the product, a fake pool in the C++ tests.
#pragma once

#include "core/scalar.h"

namespace qlx::cpu {

struct Threads {
  int64_t count;
  // Calls body(begin, end, context) on ranges that together cover [0, task_count).
  void (*run)(int64_t task_count, void (*body)(int64_t, int64_t, void*), void* context);
};

struct Range {
  int64_t begin, end;
};

// Part `part` of `item_count` items split into `part_count` ranges, whose sizes differ by at most one granule.
QLX_INLINE Range partition_range(int64_t item_count, int64_t granule, int64_t part_count, int64_t part) {
  const int64_t granule_count = ceil_div(item_count, granule);
  const auto get_boundary = [&](int64_t i) {
    return minimum(item_count, ceil_div(granule_count * i, part_count) * granule);
  };
  return {get_boundary(part), get_boundary(part + 1)};
}

template <class Body>
void for_each_task(const Threads& threads, int64_t task_count, Body body) {
  if (task_count == 1) return body(0);
  const auto run_range = [](int64_t begin, int64_t end, void* context) {
    for (int64_t task = begin; task < end; ++task) (*static_cast<Body*>(context))(task);
  };
  threads.run(task_count, run_range, &body);
}

// Calls body(begin, end) over `item_count` items, using a thread only if its elements outweigh its start-up cost.
template <class Body>
void for_each_range(const Threads& threads, int64_t item_count, int64_t elements_per_item, Body body) {
  constexpr int64_t kElementsPerThread = 8192;
  const int64_t part_count = clamp<int64_t>(item_count * elements_per_item / kElementsPerThread, 1,
                                            minimum(threads.count, maximum<int64_t>(item_count, 1)));
  for_each_task(threads, part_count, [&](int64_t part) {
    const Range range = partition_range(item_count, 1, part_count, part);
    body(range.begin, range.end);
  });
}

}  // namespace qlx::cpu
