// A minimal test framework for code that has to run under qemu and the sanitizers.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <vector>

#include "core/error.h"
#include "cpu/backend.h"

namespace qlx::testing {

struct Test {
  const char* name;
  void (*run)(const cpu::Kernel&);
};
inline std::vector<Test> all_tests;

#define TEST(name)                                                       \
  static void name(const cpu::Kernel&);                                  \
  static const Test& name##_entry = all_tests.emplace_back(#name, name); \
  static void name([[maybe_unused]] const cpu::Kernel& kernel)

#define EXPECT(condition, ...) QLX_REQUIRE(condition, __FILE__, ":", __LINE__, ": ", #condition, " ", __VA_ARGS__)

inline std::mt19937 random_source;
inline int64_t draw_integer(int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random_source);
}
inline float draw_normal(float spread) { return std::normal_distribution<float>(0, spread)(random_source); }

template <class T>
T draw_choice(std::initializer_list<T> choices) {
  return choices.begin()[draw_integer(0, choices.size() - 1)];
}

// A thread pool that reports `count` threads.
cpu::Threads make_threads(int64_t count);

// An array that ends at an inaccessible guard page.
template <class T>
class Guarded {
 public:
  template <class Make>
  Guarded(int64_t count, Make make) : page_(sysconf(_SC_PAGESIZE)), bytes_(round_up(count * sizeof(T), page_)) {
    start_ =
        static_cast<char*>(mmap(nullptr, bytes_ + page_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start_ + bytes_, page_, PROT_NONE);
    data = reinterpret_cast<T*>(start_ + bytes_) - count;
    for (int64_t i = 0; i < count; ++i) data[i] = static_cast<T>(make());
  }
  explicit Guarded(int64_t count) : Guarded(count, [] { return 99; }) {}
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(start_, bytes_ + page_); }

  T& operator[](int64_t index) const { return data[index]; }
  T* data;

 private:
  const int64_t page_, bytes_;
  char* start_;
};

}  // namespace qlx::testing
