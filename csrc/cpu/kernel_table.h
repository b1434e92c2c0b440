// The CPU kernels by instruction set and weight format, listed once for dispatch, the tests and the report.
#pragma once

#include <span>
#include <string_view>

#include "cpu/loops.h"

namespace qlx::cpu {

struct Kernel {
  std::string_view name;
  const MicroKernel& per_channel;  // int8 with one scale per channel
  const MicroKernel& grouped;      // int4 and int8 in groups
  const Loops& loops;              // includes the fp8 tile
  bool (*is_supported)();
};

// From the slowest to the fastest.
std::span<const Kernel> get_kernels();

// The fastest kernel that this CPU supports, up to `cap`. An empty cap sets no limit.
const Kernel& select_kernel(std::string_view cap);

inline const MicroKernel& select_micro_kernel(const Kernel& kernel, const WeightFormat& format) {
  if (format.value_type == ValueType::Fp8E4M3) return kernel.loops.fp8;
  return format.group_size == 0 ? kernel.per_channel : kernel.grouped;
}

}  // namespace qlx::cpu
