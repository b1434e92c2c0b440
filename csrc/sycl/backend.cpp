#include "sycl/backend.h"

#include "core/microscaling.h"

namespace qlx::xpu {

void XpuBackend::execute(Primitive& primitive, std::span<const void* const> pointers) {
  void* scratchpad = primitive.scratchpad_bytes ? allocate(primitive.scratchpad_bytes) : nullptr;
  primitive.execute(queue_state_->stream, pointers, scratchpad);
}

void XpuBackend::run(const PermutationProblem& p) {
  if (p.row_bytes == 0) return;
  const uint64_t offsets =
      reinterpret_cast<uintptr_t>(p.src) | reinterpret_cast<uintptr_t>(p.dst) | p.row_bytes | p.src_row_stride;
  const int32_t word_bytes = offsets % 16 == 0 ? 16 : offsets % 4 == 0 ? 4 : 1;
  const sycl::range<2> range(p.row_count, p.row_bytes / word_bytes);
  launch(KernelId::permutation, PermutationArguments{p, word_bytes}, range, get_work_group(range[0], range[1]));
}

void XpuBackend::run(const MicroscalingProblem& p) {
  launch<1>(KernelId::microscale, p, p.block_count * (kMxBlock / kChunkSize), kWorkGroupSize);
}

}  // namespace qlx::xpu
