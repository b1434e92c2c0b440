// What is created once per device: its engine, its kernels, and its caches of streams and primitives.
#pragma once

#include "sycl/kernels.h"
#include "sycl/lru_cache.h"
#include "sycl/matmul.h"
#include "sycl/reorder.h"

namespace qlx::xpu {

class DeviceState {
 public:
  DeviceState(sycl::device device, sycl::context context);

  // These two are null if oneDNN has no implementation.
  std::shared_ptr<Primitive> get_matmul(const MatmulDescription&);
  std::shared_ptr<Primitive> get_reorder(const ReorderDescription&);
  bool has_tuned_matmul(const MatmulTypes&);
  const sycl::kernel& get_kernel(KernelId);

  const sycl::device device;
  const sycl::context context;
  const dnnl::engine engine;

 private:
  // The tuned GEMM accepts no run-time sizes, so each row count has its own primitives.
  static constexpr size_t kPrimitiveCapacity = 4096;

  struct LazyKernel {
    std::once_flag once;
    std::optional<sycl::kernel> kernel;
  };

  LruCache<MatmulDescription, Primitive> matmuls_{kPrimitiveCapacity};
  LruCache<ReorderDescription, Primitive> reorders_{kPrimitiveCapacity};
  LruCache<MatmulTypes, bool> tuned_types_{kPrimitiveCapacity};
  LazyKernel kernels_[static_cast<int>(KernelId::Count)];
};

struct QueueState {
  DeviceState& device;
  dnnl::stream stream;
};

std::shared_ptr<QueueState> get_queue_state(sycl::queue& queue);

}  // namespace qlx::xpu
