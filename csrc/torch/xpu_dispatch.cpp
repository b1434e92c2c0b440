// The XPU dispatch key: the tensor's device, its current stream, and memory from torch's allocator.
#include <torch/csrc/stable/accelerator.h>

#include "sycl/backend.h"
#include "torch/plan_operators.h"

namespace qlx::ops {
namespace {

namespace accelerator = torch::stable::accelerator;

class XpuScope {
  std::optional<accelerator::DeviceGuard> guard_;
  std::optional<xpu::XpuBackend> backend_;

 public:
  explicit XpuScope(Device device) : call(create_backend(device), Layout::PaddedRows, device) {}
  Call call;

 private:
  // If the first argument is on another device, the argument checks report the mismatch.
  Backend* create_backend(Device device) {
    if (device.type != aoti_torch_device_type_xpu()) return nullptr;
    guard_.emplace(device.index);
    auto& queue = *static_cast<sycl::queue*>(accelerator::getCurrentStream(device.index).nativeHandle());
    // The caching allocator reuses a block only for later work on the same stream.
    return &backend_.emplace(queue, [this](int64_t byte_count) {
      return call.retain(call.empty(Sizes(&byte_count, 1), DType::U8)).output_data();
    });
  }
};

void run_plans(Call& call, const Tensor& rows, const Dims& handles, const std::vector<Tensor>& tensors,
               const Dims& slots, const Dims& token_ranges) {
  const BoundPlans bound = bind_plans(call, rows, handles, tensors, slots, token_ranges);
  run_problems(static_cast<xpu::XpuBackend&>(*call.backend), bound);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu_plan, XPU, library) { register_plan_operators<XpuScope, run_plans>(library); }

STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu, XPU, library) { register_backend<XpuScope>(library); }

}  // namespace qlx::ops
