// Looks up rows of a packed weight.
#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/pack.h"
#include "cpu/scratch.h"

namespace qlx::cpu {

void CpuBackend::run(const EmbeddingProblem& p) {
  const Weight& w = p.weight;
  const int64_t row_count = w.expert_count * w.channel_count, group_count = get_group_count(w.format, w.depth);
  for (int64_t i = 0; i < p.index_count; ++i) {
    const int64_t index = read_index(p.indices, i);
    QLX_REQUIRE(index >= 0 && index < row_count, "indices holds ", index, " at flat position ", i,
                ", which is out of range; accepted: 0 to ", row_count - 1);
  }
  if (w.depth == 0) return;
  const PanelReader reader(w);
  for_each_range(threads_, p.index_count, w.depth, [&](int64_t begin, int64_t end) {
    const int64_t padded_depth = get_padded_depth(w.depth);
    auto* values = get_scratch<uint8_t>(Scratch::WeightRow, padded_depth);
    float* buffer = get_scratch<float>(Scratch::FloatRow, padded_depth + 2 * group_count);
    float *scales = buffer + padded_depth, *zero_points = scales + group_count;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t index = read_index(p.indices, i), expert = index / w.channel_count,
                    channel = index % w.channel_count;
      reader.read_values(expert, channel, values);
      const StridedOperand row_scales = reader.get_scales(expert, channel),
                           row_zero_points = reader.get_zero_points(expert, channel);
      for (int64_t group = 0; group < group_count; ++group) {
        scales[group] = read_value(row_scales, group);
        zero_points[group] = read_value(row_zero_points, group);
      }
      kernel_.loops.decode_embedding_row(p, {values, scales, zero_points}, index, get_address(p.out, i, 0), buffer);
    }
  });
}

}  // namespace qlx::cpu
