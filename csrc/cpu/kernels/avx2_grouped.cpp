// Grouped weights on AVX2: 4 rows by 16 channels. vpmaddubsw cannot saturate on 4-bit weights.
#include "cpu/kernels/avx2/vectors.h"
#include "cpu/kernels/grouped_tile.h"

namespace qlx::cpu {
namespace {

struct Avx2 : GroupedIsa<32> {
  using Accumulator = Words;
  // Eight pairs of 15 * 128 fit int16.
  static constexpr int kRows = 4, kMaxWeight = 15, kMaxSteps = 8;

  QLX_INLINE Words accumulate(Words sum, Bytes w, Bytes a, bool is_first) {
    const auto pairs = Words(_mm256_maddubs_epi16(__m256i(w), __m256i(a)));
    sum = is_first ? pairs : sum + pairs;
    pin_to_register(sum);
    return sum;
  }

  template <int Factor>
  QLX_INLINE Integers widen(Words sum) {
    return Integers(multiply_add_words(sum, Words{} + uint16_t{Factor}));
  }
};

}  // namespace

extern const MicroKernel kAvx2Grouped{multiply_grouped_tile<Avx2>, kMaxTileRows, DType::I8, 24};

}  // namespace qlx::cpu
