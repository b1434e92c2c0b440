// Distributes the rows of a RowQuantizationProblem among threads.
#include "cpu/backend.h"
#include "cpu/scratch.h"

namespace qlx::cpu {

void CpuBackend::run(const RowQuantizationProblem& p) {
  for_each_range(threads_, p.input.row_count, p.input.depth, [&](int64_t begin, int64_t end) {
    kernel_.loops.quantize_rows(p, begin, end, get_scratch<float>(Scratch::FloatRow, p.input.depth));
  });
}

}  // namespace qlx::cpu
