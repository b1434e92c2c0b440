// The XPU back end for one call. It only enqueues: nothing here waits or reads device memory.
#pragma once

#include <bit>
#include <functional>

#include "core/backend.h"
#include "sycl/device/arguments.h"
#include "sycl/device_state.h"

namespace qlx::xpu {

// Rows of bytes, or of wider elements. The strides count elements.
struct StridedArray {
  const void* data;
  std::array<int64_t, kLowRank> strides;
};

class XpuBackend final : public Backend {
 public:
  // Returns device memory that stays valid for all the work that this call enqueues.
  using Allocate = std::function<void*(int64_t byte_count)>;

  XpuBackend(sycl::queue& queue, Allocate allocate)
      : allocate(std::move(allocate)), queue_(queue), queue_state_(get_queue_state(queue)) {}

  void pack(const Weight& plain, int8_t* packed, int64_t byte_count) override;
  void unpack(const Weight& packed, int8_t* rows) override;
  void run(const LinearProblem&) override;
  void run(const PackingProblem&) override;
  void run(const EmbeddingProblem&) override;
  void run(const RowQuantizationProblem&) override;
  void run(const ElementwiseProblem&) override;
  void run(const PermutationProblem&) override;
  void run(const MicroscalingProblem&) override;
  void run(const RowProgramProblem&);
  void run(const AttentionProblem&);

  DeviceState& get_device_state() const { return queue_state_->device; }
  void copy(DType dtype, std::array<int64_t, kLowRank> sizes, StridedArray src, StridedArray dst,
            uint32_t xor_mask = 0);
  void clear(void* data, int64_t byte_count) { queue_.memset(data, 0, byte_count); }
  void execute(Primitive&, std::span<const void* const> pointers);

  // `range` is rounded up to whole work-groups. A kernel that takes local memory gets `local_float_count` floats.
  template <int Dimensions, class Arguments>
  void launch(KernelId id, const Arguments& arguments, sycl::range<Dimensions> range,
              sycl::range<Dimensions> work_group, int64_t local_float_count = 0) {
    namespace experimental = sycl::ext::oneapi::experimental;
    const sycl::kernel& kernel = get_device_state().get_kernel(id);
    for (int d = 0; d < Dimensions; ++d) range[d] = round_up(range[d], work_group[d]);
    experimental::submit(queue_, [&](sycl::handler& handler) {
      handler.set_arg(0, arguments);
      if (local_float_count > 0) handler.set_arg(1, sycl::local_accessor<float>(local_float_count, handler));
      handler.parallel_for(sycl::nd_range<Dimensions>(range, work_group), kernel);
    });
  }

  // Launches one work-group for each row of `depth` values.
  template <class Arguments>
  void launch_per_row(KernelId id, const Arguments& arguments, int64_t row_count, int64_t depth,
                      int64_t local_float_count = 0) {
    const int64_t size = clamp<int64_t>(get_row_buffer_size(depth) / kChunkSize, kSubGroupSize, kMaxRowWorkGroupSize);
    launch<1>(id, arguments, row_count * size, size, local_float_count);
  }

  const Allocate allocate;

 private:
  sycl::queue& queue_;
  const std::shared_ptr<QueueState> queue_state_;
};

// A work-group for a range of rows and columns. It spans several rows if they are short.
inline sycl::range<2> get_work_group(size_t row_count, size_t column_count) {
  const size_t width = std::min<size_t>(std::bit_ceil(column_count), kWorkGroupSize);
  return {std::min(std::bit_ceil(row_count), kWorkGroupSize / width), width};
}

// For the kernels that decode a weight in Layout::PaddedRows.
PackedWeight describe_packed_weight(const Weight& weight);

}  // namespace qlx::xpu
