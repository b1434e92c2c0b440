#include "cpu/backend.h"

namespace qlx::cpu {

void CpuBackend::run(const RowProgramProblem& p) {
  for_each_range(threads_, p.batch_size * p.token_count, p.element_count,
                 [&](int64_t begin, int64_t end) { kernel_.loops.run_row_program(p, begin, end); });
}

}  // namespace qlx::cpu
