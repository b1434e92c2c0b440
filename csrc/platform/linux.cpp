#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "platform/platform.h"

namespace qlx::platform {
namespace {

#if defined(__x86_64__)
struct CpuidRegisters {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

CpuidRegisters read_cpuid(unsigned leaf, unsigned subleaf) {
  CpuidRegisters r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

// Linux enables the AMX tile registers for a process only on request.
bool request_amx_permission() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// __builtin_cpu_supports also checks that the system saves the registers, but clang's lacks some extensions.
CpuFeatures detect_cpu_features() {
  constexpr unsigned kF16cBit = 1u << 29, kAvxVnniBit = 1u << 4, kAmxInt8Bit = 1u << 25;
  __builtin_cpu_init();
  CpuFeatures features;
  features.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && read_cpuid(1, 0).ecx & kF16cBit;
  features.avx_vnni = features.avx2 && read_cpuid(7, 1).eax & kAvxVnniBit;
  features.avx512_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  features.amx_int8 = features.avx512_vnni && read_cpuid(7, 0).edx & kAmxInt8Bit && request_amx_permission();
  return features;
}
#elif defined(__aarch64__)
CpuFeatures detect_cpu_features() {
  const unsigned long capabilities = getauxval(AT_HWCAP);
  return {.neon_dot = (capabilities & HWCAP_ASIMDDP) != 0, .sve = (capabilities & HWCAP_SVE) != 0};
}
#else
CpuFeatures detect_cpu_features() { return {}; }
#endif

}  // namespace

const CpuFeatures& get_cpu_features() {
  static const CpuFeatures features = detect_cpu_features();
  return features;
}

int64_t get_l2_cache_bytes() {
  const long byte_count = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return byte_count > 0 ? byte_count : 0;
}

void request_huge_pages(void* data, int64_t byte_count) {
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePageBytes - 1) & -kHugePageBytes, end = (start + byte_count) & -kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace qlx::platform
