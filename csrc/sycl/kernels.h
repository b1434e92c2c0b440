// The SYCL kernels. The library holds their SPIR-V, which the driver translates when a kernel is first used.
#pragma once

#include <sycl/sycl.hpp>

// The entry points of device/kernels.cpp.
// clang-format off
#define QLX_KERNELS(X) \
  X(prologue) X(long_row_prologue) X(matmul) X(embedding) X(copy) X(convert) X(apply_function) \
  X(apply_derivative) X(high_rank_elementwise) X(gather) X(permutation) X(microscale) \
  X(row_program) X(cache_append) X(attention)
// clang-format on

namespace qlx::xpu {

#define QLX_ENUMERATOR(name) name,
enum class KernelId { QLX_KERNELS(QLX_ENUMERATOR) Count };
#undef QLX_ENUMERATOR

sycl::kernel build_kernel(KernelId id, const sycl::context& context, const sycl::device& device);

}  // namespace qlx::xpu
