// Gives a CPU or CUDA build of torch two "xpu" devices, each with its own SYCL context and two queues.
// Tensors live in host USM, and ATen's operators run on the CPU once the queues have drained.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <bit>
#include <sycl/sycl.hpp>

namespace at {
namespace {

namespace graphs = sycl::ext::oneapi::experimental;
constexpr int kDeviceCount = 2, kQueueCount = 2;

struct FakeDevice {
  sycl::device device;
  sycl::context context{device};
  std::vector<sycl::queue> queues;
  std::map<size_t, std::vector<void*>> free_blocks[kQueueCount];
  std::mutex mutex;

  explicit FakeDevice(sycl::device device) : device(device) {
    for (int i = 0; i < kQueueCount; ++i) queues.emplace_back(context, device, sycl::property::queue::in_order{});
  }
};

// Both use the same SYCL device if the platform has only one.
FakeDevice& get_fake_device(int index) {
  static const std::vector<sycl::device> devices = sycl::platform().get_devices();
  static auto* all = new FakeDevice[kDeviceCount]{FakeDevice(devices.front()), FakeDevice(devices.back())};
  return all[index];
}

thread_local DeviceIndex active_device = 0;
thread_local int active_queue = 0;

sycl::queue& get_queue(int device = active_device) { return get_fake_device(device).queues[active_queue]; }

// Only the current queue, so that a test detects work sent to another. A simulated GPU signals no completion.
void synchronize() {
  for (int device = 0; device < kDeviceCount && get_fake_device(0).device.is_cpu(); ++device)
    get_queue(device).wait_and_throw();
}

// Like torch's: a freed block is at once handed to later work on the same queue.
struct CachingAllocator : Allocator {
  struct Block {
    void* data;
    size_t bytes;
    int device, queue;
  };

  DataPtr allocate(size_t byte_count) override {
    auto* block = new Block{nullptr, std::bit_ceil(byte_count + 1), active_device, active_queue};
    FakeDevice& owner = get_fake_device(active_device);
    const std::lock_guard lock(owner.mutex);
    std::vector<void*>& free_blocks = owner.free_blocks[active_queue][block->bytes];
    if (free_blocks.empty()) free_blocks.push_back(sycl::aligned_alloc_host(512, block->bytes, owner.context));
    block->data = free_blocks.back();
    free_blocks.pop_back();
    return {block->data, block, release_block, Device(kXPU, active_device)};
  }

  static void release_block(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    const std::lock_guard lock(get_fake_device(block->device).mutex);
    get_fake_device(block->device).free_blocks[block->queue][block->bytes].push_back(block->data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(kXPU, &allocator)

struct FakeGuard : c10::impl::NoOpDeviceGuardImpl<kXPU> {
  Device getDevice() const override { return {kXPU, active_device}; }
  Device exchangeDevice(Device next) const override { return {kXPU, std::exchange(active_device, next.index())}; }
  void setDevice(Device next) const override { active_device = next.index(); }
  void uncheckedSetDevice(Device next) const noexcept override { active_device = next.index(); }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::UNSAFE, device, active_queue); }
  Stream exchangeStream(Stream next) const noexcept override { return getStream(next.device()); }
  void* getStreamNativeHandle(const Stream stream) const override {
    return &get_fake_device(stream.device_index()).queues[stream.id()];
  }
  void synchronizeDevice(const DeviceIndex) const override { synchronize(); }
};
C10_REGISTER_GUARD_IMPL(XPU, FakeGuard);

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return detail::empty_strided_generic(sizes, strides, &allocator, DispatchKeySet(DispatchKey::XPU),
                                       dtype_or_default(dtype));
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return detail::empty_generic(sizes, &allocator, DispatchKeySet(DispatchKey::XPU), dtype_or_default(dtype), format);
}

Tensor& copy(Tensor& to, const Tensor& from, bool) {
  const auto view_on_cpu = [](const Tensor& t) {
    return from_blob(t.data_ptr(), t.sizes(), t.strides(), TensorOptions(t.dtype()));
  };
  synchronize();
  view_on_cpu(to).copy_(view_on_cpu(from));
  return to;
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, std::optional<MemoryFormat> format) {
  if (self.sizes() == sizes) return self;
  TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  const size_t byte_count = (self.storage_offset() + self.numel()) * self.itemsize();
  if (const Storage& storage = self.storage(); byte_count > storage.nbytes()) {
    const c10::DeviceGuard guard(self.device());
    synchronize();
    DataPtr data = allocator.allocate(byte_count);
    std::memcpy(data.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(byte_count);
  }
  return self;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) { return resize(to, from.sizes(), {}).copy_(from); }

Tensor& set_storage(Tensor& self, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  strides.data() ? impl.set_sizes_and_strides(sizes, strides) : impl.set_sizes_contiguous(sizes);
  return self;
}

// The CPU fallback cannot run a convolution, which torch dispatches by device type.
Tensor convolve_on_cpu(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, IntArrayRef stride,
                       IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                       int64_t groups) {
  return convolution(x.cpu(), weight.cpu(), bias && bias->defined() ? bias->cpu() : Tensor(), stride, padding, dilation,
                     transposed, output_padding, groups)
      .to(x.device());
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { native::cpu_fallback(op, stack); }

TORCH_LIBRARY_IMPL(_, XPU, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }
TORCH_LIBRARY_IMPL(aten, XPU, library) {
  library.impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  library.impl("copy_", copy).impl("_copy_from_and_resize", copy_and_resize);
  library.impl("resize_", resize).impl("convolution_overrideable", convolve_on_cpu);
  library.impl("set_.source_Storage_storage_offset", set_storage)
      .impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_))
      .impl("set_.source_Tensor", native::set_tensor_);
  library.impl("unfold", native::unfold)
      .impl("view_as_real", native::view_as_real)
      .impl("view_as_complex", native::view_as_complex);
  library.impl("as_strided", native::as_strided_tensorimpl)
      .impl("view", native::view)
      .impl("_reshape_alias", native::_reshape_alias);
}

auto& recording = *new std::optional<graphs::command_graph<graphs::graph_state::modifiable>>;

}  // namespace

struct XPUHooks : XPUHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasXPU() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
};
REGISTER_XPU_HOOKS(XPUHooks);

// torch accepts one accelerator type, so the hooks of a CUDA build are replaced with those of a build without CUDA.
const auto* const kNoCudaHooks = std::construct_at(const_cast<CUDAHooksInterface*>(&detail::getCUDAHooks()));

extern "C" {

sycl::queue* get_fake_device_queue() { return &get_queue(); }
void use_queue(int index) { active_queue = index; }

const char* get_device_name() {
  static const std::string name = get_fake_device(0).device.get_info<sycl::info::device::name>();
  return name.c_str();
}

// Records the current queue into a graph. Meanwhile SYCL throws at any wait.
void begin_capture() {
  recording.emplace(get_fake_device(active_device).context, get_fake_device(active_device).device)
      .begin_recording(get_queue());
}

void end_capture() { recording->end_recording(); }

// Counts the kernels and the other commands, such as copies, that were recorded.
void count_captured_commands(int* kernel_count, int* other_count) {
  for (const graphs::node& node : recording->get_nodes()) {
    if (node.get_type() != graphs::node_type::empty)
      ++*(node.get_type() == graphs::node_type::kernel ? kernel_count : other_count);
  }
}

void replay_capture() {
  get_queue().ext_oneapi_graph(recording->finalize());
  synchronize();
}
void synchronize_queues() { synchronize(); }
bool has_distinct_devices() { return get_fake_device(0).device != get_fake_device(1).device; }
}

}  // namespace at
