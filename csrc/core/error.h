// Bad input becomes an exception whose text is built only on failure.
#pragma once

#include <sstream>
#include <stdexcept>

namespace qlx {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace qlx

#define QLX_REQUIRE(condition, ...)             \
  do {                                          \
    if (!(condition)) ::qlx::fail(__VA_ARGS__); \
  } while (false)
