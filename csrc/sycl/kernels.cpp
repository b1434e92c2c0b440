#include "sycl/kernels.h"

#include <algorithm>

namespace qlx::xpu {
namespace {

using namespace std::string_view_literals;

struct KernelImage {
  std::string_view name, spirv;
};

constexpr KernelImage kKernelImages[] = {
#include "kernel_images.inc"
};

#define QLX_IMAGE(id) *std::ranges::find(kKernelImages, std::string_view(#id), &KernelImage::name),
constexpr KernelImage kImageById[] = {QLX_KERNELS(QLX_IMAGE)};
#undef QLX_IMAGE

}  // namespace

sycl::kernel build_kernel(KernelId id, const sycl::context& context, const sycl::device& device) {
  namespace experimental = sycl::ext::oneapi::experimental;
  const auto& [name, spirv] = kImageById[static_cast<int>(id)];
  const auto* bytes = reinterpret_cast<const std::byte*>(spirv.data());
  auto source = experimental::create_kernel_bundle_from_source(context, experimental::source_language::spirv,
                                                               std::vector(bytes, bytes + spirv.size()));
  // GPUs approximate both operations by default, which would give other scales than the CPU's.
  experimental::build_options options("-cl-fp32-correctly-rounded-divide-sqrt");
  // The CPU device replaces the GPU in tests, and its optimizer takes over 10 seconds for a kernel.
  if (device.is_cpu()) options.add("-cl-opt-disable");
  return experimental::build(source, {device}, experimental::properties{options})
      .ext_oneapi_get_kernel("__sycl_kernel_" + std::string(name));
}

}  // namespace qlx::xpu
