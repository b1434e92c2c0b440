// Every operating-system call that the library makes. A port implements this header in one source file.
#pragma once

#include <cstdint>

namespace qlx::platform {

// Instruction sets that both the CPU and the operating system support. Those of other architectures are false.
struct CpuFeatures {
  bool avx2 = false, avx_vnni = false, avx512_vnni = false, amx_int8 = false;
  bool neon_dot = false, sve = false;
};

const CpuFeatures& get_cpu_features();

// Of one core, or 0 if the system does not report it.
int64_t get_l2_cache_bytes();

// A hint: it has no effect on a buffer that spans no whole huge page, or where the system has none.
void request_huge_pages(void* data, int64_t byte_count);

}  // namespace qlx::platform
