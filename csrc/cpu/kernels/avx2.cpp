// AVX2, exact on all values. Its byte product, vpmaddubsw, saturates on full-range operands, so
// each tile uses one of three methods that avoid saturation.
#include "cpu/kernels/avx2/nibbles.h"
#include "cpu/kernels/avx2/short_sums.h"
#include "cpu/kernels/avx2/winograd.h"

namespace qlx::cpu {
namespace {

constexpr int64_t kShortSumRows = 6;

void multiply(const Tile& tile) {
  if (tile.row_count < kRows || tile.depth == 0) return multiply_by_nibbles(tile);
  if (tile.row_count >= kShortSumRows && are_outliers_rare(tile)) return multiply_by_short_sums(tile);
  multiply_by_winograd(tile);
}

}  // namespace

extern const MicroKernel kAvx2{.multiply = multiply,
                               .tile_rows = kMaxTileRows,
                               .activation_dtype = DType::U8,
                               .macs_per_cycle = 24,
                               .annotate_row = annotate_row,
                               .min_annotated_rows = kShortSumRows,
                               .row_expansion = kRowExpansion,
                               .preferred_rms = 28};

}  // namespace qlx::cpu
