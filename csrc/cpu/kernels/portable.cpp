// Plain C++ for any CPU. Each depth position has its own sum, so the inner loop is elementwise.
#include "cpu/kernels/grouped_tile.h"

namespace qlx::cpu {
namespace {

void multiply_row(int64_t block_count, const uint8_t* row, const int8_t* weights, int32_t* out) {
  int32_t sums[kPanelGroupBytes] = {};
  for (int64_t block = 0; block < block_count; ++block, row += kDepthBlock) {
    for (int k = 0; k < kDepthBlock; k += kDepthGroup, weights += kPanelGroupBytes) {
      int16_t a[16];
      for (int i = 0; i < 16; ++i) a[i] = static_cast<int8_t>(row[k + i % kDepthGroup]);
      for (int part = 0; part < kPanelGroupBytes; part += 16) {
        for (int i = 0; i < 16; ++i) sums[part + i] += static_cast<int16_t>(a[i] * weights[part + i]);
      }
    }
  }
  for (int n = 0; n < kPanelWidth; ++n) out[n] = sums[4 * n] + sums[4 * n + 1] + sums[4 * n + 2] + sums[4 * n + 3];
}

void multiply(const Tile& tile) {
  for (int64_t panel = 0; panel < tile.panel_count; ++panel) {
    for (int64_t row = 0; row < tile.row_count; ++row) {
      multiply_row(count_depth_blocks(tile), get_row(tile, row), get_panel(tile, panel),
                   tile.products + row * kTileColumns + panel * kPanelWidth);
    }
  }
}

// Sums the even and the odd bytes of each 16-bit lane.
struct PortableGrouped : GroupedIsa<16> {
  using Accumulator = int16_t __attribute__((vector_size(16)));
  using Unsigned = uint16_t __attribute__((vector_size(16)));
  using Wide = uint32_t __attribute__((vector_size(16)));
  static constexpr int kRows = 2, kMaxWeight = 15, kMaxSteps = 8;

  QLX_INLINE Accumulator accumulate(Accumulator sum, Bytes w, Bytes a, bool) {
    return sum + (Accumulator(w) & 0xff) * (Accumulator(Unsigned(a) << 8) >> 8) +
           (Accumulator(w) >> 8) * (Accumulator(a) >> 8);
  }

  template <int Factor>
  QLX_INLINE Integers widen(Accumulator sum) {
    return ((Integers(Wide(sum) << 16) >> 16) + (Integers(sum) >> 16)) * Factor;
  }
};

}  // namespace

extern const MicroKernel kPortable{multiply, 32, DType::I8, 4};
extern const MicroKernel kPortableGrouped{multiply_grouped_tile<PortableGrouped>, kMaxTileRows, DType::I8, 4};

}  // namespace qlx::cpu
