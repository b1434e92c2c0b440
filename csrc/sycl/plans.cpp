// The steps of an execution plan other than its linear layers, as launches.
#include "sycl/backend.h"

namespace qlx::xpu {

void XpuBackend::run(const RowProgramProblem& p) {
  launch<1>(KernelId::row_program, p, p.batch_size * p.token_count * kWorkGroupSize, kWorkGroupSize);
}

void XpuBackend::run(const AttentionProblem& p) {
  const int64_t row_count = p.batch_size * p.query_count;
  if (p.new_key.data) launch<1>(KernelId::cache_append, p, row_count * p.key_head_count * kSubGroupSize, kSubGroupSize);
  launch<1>(KernelId::attention, p, row_count * p.head_count * kAttentionBlockSize, kAttentionBlockSize,
            kAttentionBlockSize + p.value_depth);
}

}  // namespace qlx::xpu
