// Distributes the blocks of a MicroscalingProblem among threads.
#include "core/microscaling.h"

#include "cpu/backend.h"

namespace qlx::cpu {

void CpuBackend::run(const MicroscalingProblem& p) {
  for_each_range(threads_, p.block_count, kMxBlock,
                 [&](int64_t begin, int64_t end) { kernel_.loops.run_microscaling(p, begin, end); });
}

}  // namespace qlx::cpu
