// AVX-VNNI: 6 rows by 16 channels in 12 registers.
#include "cpu/kernels/dot_tile.h"
#include "cpu/kernels/grouped_tile.h"
#include "cpu/kernels/x86_intrinsics.h"

namespace qlx::cpu {
namespace {

struct AvxVnni {
  using Vector = int32_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kAccumulators = 12;
  static Vector load(const int8_t* from) { return Vector(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))); }
  static Vector broadcast(int32_t packed_bytes) { return Vector(_mm256_set1_epi32(packed_bytes)); }
  static Vector dot(Vector sum, Vector a, Vector w) {
    return Vector(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(w)));
  }
  static void store(int32_t* to, Vector sum) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(sum)); }
};

struct AvxVnniGrouped : GroupedIsa<32> {
  static constexpr int kRows = 6;
  QLX_INLINE Integers accumulate(Integers sum, Bytes w, Bytes a, bool) {
    return AvxVnni::dot(sum, Integers(w), Integers(a));
  }
};

}  // namespace

extern const MicroKernel kAvxVnni{multiply_dot_tile<AvxVnni>, 48, DType::U8, 64};
extern const MicroKernel kAvxVnniGrouped{multiply_grouped_tile<AvxVnniGrouped>, kMaxTileRows, DType::I8, 56};

}  // namespace qlx::cpu
