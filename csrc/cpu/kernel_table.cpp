#include "cpu/kernel_table.h"

#include <string>

#include "core/error.h"
#include "platform/platform.h"

namespace qlx::cpu {

extern const MicroKernel kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kAmx, kNeon, kSve;
extern const MicroKernel kPortableGrouped, kAvx2Grouped, kAvxVnniGrouped, kAvx512VnniGrouped, kNeonGrouped;
extern const Loops kPortableLoops, kAvx2Loops, kAvx512Loops, kSveLoops;

namespace {

using platform::CpuFeatures;

bool is_always_supported() { return true; }

template <bool CpuFeatures::* Feature>
bool has_feature() {
  return platform::get_cpu_features().*Feature;
}

const Kernel kKernels[] = {
    {"portable", kPortable, kPortableGrouped, kPortableLoops, is_always_supported},
#if defined(__x86_64__)
    {"avx2", kAvx2, kAvx2Grouped, kAvx2Loops, has_feature<&CpuFeatures::avx2>},
    {"avx_vnni", kAvxVnni, kAvxVnniGrouped, kAvx2Loops, has_feature<&CpuFeatures::avx_vnni>},
    {"avx512_vnni", kAvx512Vnni, kAvx512VnniGrouped, kAvx512Loops, has_feature<&CpuFeatures::avx512_vnni>},
    {"amx", kAmx, kAvx512VnniGrouped, kAvx512Loops, has_feature<&CpuFeatures::amx_int8>},
#elif defined(__aarch64__)
    {"neon", kNeon, kNeonGrouped, kPortableLoops,
     has_feature<&CpuFeatures::neon_dot>},  // NEON itself is part of the baseline
    {"sve", kSve, has_feature<&CpuFeatures::neon_dot>() ? kNeonGrouped : kPortableGrouped, kSveLoops,
     has_feature<&CpuFeatures::sve>},
#endif
};

}  // namespace

std::span<const Kernel> get_kernels() { return kKernels; }

const Kernel& select_kernel(std::string_view cap) {
  const Kernel* best = nullptr;
  std::string names;
  for (const Kernel& kernel : kKernels) {
    if (kernel.is_supported()) best = &kernel;
    if (kernel.name == cap) return *best;
    names.append(names.empty() ? "" : ", ").append(kernel.name);
  }
  QLX_REQUIRE(cap.empty(), "QLINEAR_XPU_ISA is '", cap, "'; accepted: ", names);
  return *best;
}

}  // namespace qlx::cpu
