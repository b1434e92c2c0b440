// AVX-512 VNNI: 6 rows by 64 channels in 24 registers.
#include "cpu/kernels/dot_tile.h"
#include "cpu/kernels/grouped_tile.h"
#include "cpu/kernels/x86_intrinsics.h"

namespace qlx::cpu {
namespace {

struct Avx512Vnni {
  // As int32 lanes: GCC copies every accumulator on every step if they are __m512i.
  using Vector = int32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kAccumulators = 24;
  static Vector load(const int8_t* from) { return Vector(_mm512_loadu_si512(from)); }
  static Vector broadcast(int32_t packed_bytes) { return Vector(_mm512_set1_epi32(packed_bytes)); }
  static Vector dot(Vector sum, Vector a, Vector w) {
    return Vector(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(w)));
  }
  static void store(int32_t* to, Vector sum) { _mm512_storeu_si512(to, __m512i(sum)); }
};

struct Avx512VnniGrouped : GroupedIsa<64> {
  static constexpr int kRows = 8, kPanels = 2;
  QLX_INLINE Integers accumulate(Integers sum, Bytes w, Bytes a, bool) {
    return Avx512Vnni::dot(sum, Integers(w), Integers(a));
  }
};

}  // namespace

extern const MicroKernel kAvx512Vnni{multiply_dot_tile<Avx512Vnni>, 48, DType::U8, 128};
extern const MicroKernel kAvx512VnniGrouped{multiply_grouped_tile<Avx512VnniGrouped>, kMaxTileRows, DType::I8, 112};

}  // namespace qlx::cpu
