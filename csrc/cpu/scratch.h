// Working memory that each thread keeps between calls, so that a warm call allocates none.
#pragma once

#include <cstdint>
#include <vector>

namespace qlx::cpu {

enum class Scratch { Rows, FloatRow, WeightRow, Weights, TaskStates, Count };

// Valid until the thread next asks for the same kind. Callers bound the sizes to a few megabytes.
template <class T>
T* get_scratch(Scratch kind, int64_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[static_cast<int>(Scratch::Count)];
  std::vector<Line>& buffer = buffers[static_cast<int>(kind)];
  const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
  if (buffer.size() < lines) buffer = std::vector<Line>(lines);
  return reinterpret_cast<T*>(buffer.data());
}

}  // namespace qlx::cpu
