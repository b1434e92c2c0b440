// NEON with the dot-product extension: 6 rows by 16 channels in 24 registers.
#include <arm_neon.h>

#include "cpu/kernels/dot_tile.h"
#include "cpu/kernels/grouped_tile.h"

namespace qlx::cpu {
namespace {

struct Neon {
  using Vector = int32x4_t;
  static constexpr int kLanes = 4, kAccumulators = 24;
  static Vector load(const int8_t* from) { return vreinterpretq_s32_s8(vld1q_s8(from)); }
  static Vector broadcast(int32_t packed_bytes) { return vdupq_n_s32(packed_bytes); }
  static Vector dot(Vector sum, Vector a, Vector w) {
    return vdotq_s32(sum, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(w));
  }
  static void store(int32_t* to, Vector sum) { vst1q_s32(to, sum); }
};

// sdot takes signed weights, which a nibble also is.
struct NeonGrouped : GroupedIsa<16> {
  static constexpr int kRows = 4, kMaxWeight = 15;
  QLX_INLINE Integers accumulate(Integers sum, Bytes w, Bytes a, bool) {
    return Neon::dot(sum, Integers(w), Integers(a));
  }
};

}  // namespace

extern const MicroKernel kNeon{multiply_dot_tile<Neon>, 48, DType::I8, 32};
extern const MicroKernel kNeonGrouped{multiply_grouped_tile<NeonGrouped>, kMaxTileRows, DType::I8, 28};

}  // namespace qlx::cpu
