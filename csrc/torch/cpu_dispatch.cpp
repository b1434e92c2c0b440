// The CPU dispatch key: the chosen kernel on torch's threads.
#include <atomic>

#include "cpu/thread_team.h"
#include "platform/platform.h"
#include "torch/attention_op.h"
#include "torch/plan_operators.h"

namespace qlx::ops {
namespace {

std::atomic<const cpu::Kernel*> active_kernel{&cpu::get_kernels().front()};

cpu::Threads get_torch_threads() {
  uint32_t count;
  check(torch_get_num_threads(&count));
  return {count, [](int64_t tasks, ParallelFunc body, void* context) {
            check(torch_parallel_for(0, tasks, 1, body, context));
          }};
}

struct CpuScope {
  explicit CpuScope(Device device) : call(&backend, Layout::Panels, device) {}
  cpu::CpuBackend backend{*active_kernel.load(std::memory_order_relaxed), get_torch_threads()};
  Call call;
};

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask, bool causal,
                 std::optional<double> scale) {
  CpuScope scope(get_call_device(query));
  return run_attention(scope.backend, scope.call, query, key, value, mask, causal, scale);
}

void run_plans(Call& call, const Tensor& rows, const Dims& handles, const std::vector<Tensor>& tensors,
               const Dims& slots, const Dims& token_ranges) {
  const BoundPlans bound = bind_plans(call, rows, handles, tensors, slots, token_ranges);
  platform::request_huge_pages(rows.output_data(), rows.numel() * sizeof(float));
  cpu::run_in_thread_team(get_torch_threads(), [&](const cpu::Threads& team) {
    cpu::CpuBackend backend(*active_kernel.load(std::memory_order_relaxed), team);
    run_problems(backend, bound);
  });
}

void set_kernel_cap(const std::string& cap) { active_kernel = &cpu::select_kernel(cap); }
std::string get_kernel_name() { return std::string(active_kernel.load()->name); }

std::vector<std::string> list_supported_kernels() {
  std::vector<std::string> names;
  for (const cpu::Kernel& kernel : cpu::get_kernels()) {
    if (kernel.is_supported()) names.emplace_back(kernel.name);
  }
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu, CPU, library) {
  register_backend<CpuScope>(library);
  library.impl("_attention", boxed<attention>);
}

STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu_plan, CPU, library) { register_plan_operators<CpuScope, run_plans>(library); }

STABLE_TORCH_LIBRARY_FRAGMENT(qlinear_xpu_info, library) {
  library.def("cap_cpu_kernel(str cap) -> ()").impl("cap_cpu_kernel", boxed<set_kernel_cap>);
  library.def("cpu_kernel() -> str").impl("cpu_kernel", boxed<get_kernel_name>);
  library.def("cpu_kernels() -> str[]").impl("cpu_kernels", boxed<list_supported_kernels>);
}

}  // namespace qlx::ops
