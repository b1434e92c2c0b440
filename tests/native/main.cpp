// Runs every test on every kernel: natively where the CPU has it, else on emulated instructions.
#include <cstdio>
#include <optional>
#include <thread>

#include "harness.h"

namespace qlx::cpu {
extern const MicroKernel kEmulatedAvx2, kEmulatedAvxVnni, kEmulatedAvx512Vnni, kEmulatedAmx;
extern const MicroKernel kEmulatedAvx2Grouped, kEmulatedAvxVnniGrouped, kEmulatedAvx512VnniGrouped;
}  // namespace qlx::cpu

namespace qlx::testing {

cpu::Threads make_threads(int64_t count) {
  return {count, [](int64_t tasks, void (*body)(int64_t, int64_t, void*), void* context) {
            // Fewer threads than tasks, which OpenMP may also provide.
            const int64_t worker_count = minimum<int64_t>(tasks, 3);
            std::vector<std::jthread> workers;
            for (int64_t i = 0; i < worker_count; ++i)
              workers.emplace_back(body, tasks * i / worker_count, tasks * (i + 1) / worker_count, context);
          }};
}

namespace {

std::optional<cpu::Kernel> find_emulation([[maybe_unused]] std::string_view name) {
#ifdef __x86_64__
  const cpu::Loops& loops = cpu::select_kernel("").loops;
  if (name == "avx2") return cpu::Kernel{name, cpu::kEmulatedAvx2, cpu::kEmulatedAvx2Grouped, loops};
  if (name == "avx_vnni") return cpu::Kernel{name, cpu::kEmulatedAvxVnni, cpu::kEmulatedAvxVnniGrouped, loops};
  if (name == "avx512_vnni") return cpu::Kernel{name, cpu::kEmulatedAvx512Vnni, cpu::kEmulatedAvx512VnniGrouped, loops};
  if (name == "amx") return cpu::Kernel{name, cpu::kEmulatedAmx, cpu::kEmulatedAvx512VnniGrouped, loops};
#endif
  return std::nullopt;
}

int run_tests(const cpu::Kernel& kernel, const char* mode) {
  int failure_count = 0;
  for (const Test& test : all_tests) {
    random_source.seed(1);
    try {
      test.run(kernel);
    } catch (const std::exception& error) {
      ++failure_count;
      std::printf("FAILED %s: %s\n", test.name, error.what());
    }
  }
  std::printf("%s, %s: %zu passed, %d failed\n", kernel.name.data(), mode, all_tests.size() - failure_count,
              failure_count);
  return failure_count;
}

}  // namespace
}  // namespace qlx::testing

// With names, runs those kernels and fails if one cannot run. `--emulate` also emulates what the CPU has.
int main(int count, char** arguments) {
  using namespace qlx;
  std::vector<std::string_view> requested(arguments + 1, arguments + count);
  const bool emulate_all = std::erase(requested, "--emulate"), all = requested.empty();
  int failure_count = 0;
  for (const cpu::Kernel& kernel : cpu::get_kernels()) {
    if (!all && !std::erase(requested, kernel.name)) continue;
    const std::optional<cpu::Kernel> emulation = testing::find_emulation(kernel.name);
    if (kernel.is_supported()) failure_count += testing::run_tests(kernel, "native instructions");
    if (emulation && (emulate_all || !kernel.is_supported())) {
      failure_count += testing::run_tests(*emulation, "emulated instructions");
    } else if (!kernel.is_supported()) {
      std::printf("%s: SKIPPED, this CPU lacks it\n", kernel.name.data());
      failure_count += !all;
    }
  }
  for (std::string_view name : requested) std::printf("FAILED: no kernel is named %s\n", name.data());
  return failure_count > 0 || testing::all_tests.empty() || !requested.empty();
}
