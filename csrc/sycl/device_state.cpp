#include "sycl/device_state.h"

namespace qlx::xpu {
namespace {

DeviceState& get_device_state(const sycl::device& device, const sycl::context& context) {
  static std::mutex mutex;
  static auto& states = *new std::list<DeviceState>;  // never destroyed: at exit the SYCL runtime may be unloaded first
  const std::lock_guard lock(mutex);
  for (DeviceState& state : states) {
    if (state.device == device && state.context == context) return state;
  }
  return states.emplace_back(device, context);
}

}  // namespace

DeviceState::DeviceState(sycl::device device, sycl::context context)
    : device(device), context(context), engine(dnnl::sycl_interop::make_engine(device, context)) {}

std::shared_ptr<Primitive> DeviceState::get_matmul(const MatmulDescription& description) {
  return matmuls_.get(description, [&] { return make_matmul(engine, description); });
}

std::shared_ptr<Primitive> DeviceState::get_reorder(const ReorderDescription& description) {
  return reorders_.get(description, [&] { return make_reorder(engine, description); });
}

bool DeviceState::has_tuned_matmul(const MatmulTypes& types) {
  return *tuned_types_.get(types, [&] { return std::make_shared<bool>(probe_tuned_matmul(engine, types)); });
}

const sycl::kernel& DeviceState::get_kernel(KernelId id) {
  LazyKernel& entry = kernels_[static_cast<int>(id)];
  std::call_once(entry.once, [&] { entry.kernel = build_kernel(id, context, device); });
  return *entry.kernel;
}

// A queue's hash is the address of its implementation, which the cached stream keeps alive.
std::shared_ptr<QueueState> get_queue_state(sycl::queue& queue) {
  constexpr size_t kQueueCapacity = 1024;
  static auto& states = *new LruCache<size_t, QueueState>(kQueueCapacity);
  return states.get(std::hash<sycl::queue>{}(queue), [&] {
    DeviceState& device = get_device_state(queue.get_device(), queue.get_context());
    return std::make_shared<QueueState>(device, dnnl::sycl_interop::make_stream(device.engine, queue));
  });
}

}  // namespace qlx::xpu
