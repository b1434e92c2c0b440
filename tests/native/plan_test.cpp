// The problems that execution plans add: row programs and attention over a cache, inside one thread team.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/thread_team.h"
#include "harness.h"

namespace qlx::testing {
namespace {

TEST(row_program_computes_a_norm) {
  constexpr int32_t kWidth = 37, kTokenCount = 500, kStride = 3 * kWidth + 1;
  const auto normal = [] { return draw_normal(1); };
  const Guarded<float> x(kTokenCount * kWidth, normal), out(kTokenCount * kWidth), rows(kTokenCount * kStride);
  // Centers each row, reverses it, and takes its absolute value.
  const Segment segments[] = {{kWidth + 1, kWidth, kWidth - 1, -1, kWidth, 0}};
  const RowInstruction instructions[] = {
      {RowOperation::Load, 0, 0, kWidth},
      {RowOperation::Mean, kWidth, 0, 1, kWidth},
      {RowOperation::Subtract, 0, 0, 1},
      {RowOperation::Function, 2 * kWidth + 1, kWidth + 1, kWidth, 0, 0, {FunctionKind::Abs}},
      {RowOperation::Store, 0, 2 * kWidth + 1, kWidth, 0, 1}};
  const RowProgramProblem problem{
      rows.data,   kStride,      1,
      kTokenCount, instructions, segments,
      5,           4 * kWidth,   {{x.data, DType::F32, 0, kWidth}, {out.data, DType::F32, 0, kWidth}}};
  cpu::run_in_thread_team(make_threads(5),
                          [&](const cpu::Threads& team) { cpu::CpuBackend(kernel, team).run(problem); });
  for (int64_t token = 0; token < kTokenCount; ++token) {
    const float* row = &x[token * kWidth];
    const double mean = std::accumulate(row, row + kWidth, 0.) / kWidth;
    for (int64_t i = 0; i < kWidth; ++i)
      EXPECT(std::abs(out[token * kWidth + i] - std::abs(row[kWidth - 1 - i] - mean)) < 1e-6, token, ", ", i);
  }
}

TEST(row_program_routes_tokens) {
  constexpr int32_t kWidth = 4133, kExpertCount = 11, kTopCount = 3, kStride = kWidth + kExpertCount + 2 * kTopCount;
  const Guarded<uint16_t> weight(kExpertCount * kWidth, [] { return narrow<BFloat16>(draw_normal(0.02f)); });
  const Guarded<float> row(kStride, [] { return draw_normal(1); });
  std::copy_n(&weight[0], kWidth, &weight[5 * kWidth]);  // a tie
  const RowInstruction instructions[] = {{RowOperation::Product, kWidth, 0, kExpertCount, kWidth},
                                         {RowOperation::TopK, kWidth + kExpertCount, kWidth, kTopCount, kExpertCount}};
  cpu::CpuBackend(kernel, make_threads(1))
      .run(RowProgramProblem{row.data, kStride, 1, 1, instructions, nullptr, 2, 1, {{weight.data, DType::BF16}}});
  const float *scores = &row[kWidth], *top = scores + kExpertCount;
  std::vector<int> order(kExpertCount);
  for (int expert = 0; expert < kExpertCount; ++expert) {
    double sum = 0;
    for (int k = 0; k < kWidth; ++k) sum += double{row[k]} * widen<BFloat16>(weight[expert * kWidth + k]);
    EXPECT(std::abs(scores[expert] - sum) < 1e-4, expert);
    order[expert] = expert;
  }
  std::ranges::stable_sort(order, std::greater{}, [&](int expert) { return scores[expert]; });
  for (int i = 0; i < kTopCount; ++i) EXPECT(top[i] == scores[order[i]] && top[kTopCount + i] == order[i], i);
}

TEST(attention_appends_to_a_bfloat16_cache) {
  for (int64_t query_count : {1, 3, 20}) {
    const int64_t key_count = query_count + draw_choice({0, 70, 290}), depth = draw_choice({5, 32, 136}),
                  head_count = 3;
    const auto normal = [] { return draw_normal(1); };
    const Guarded<uint16_t> cache(key_count * depth, [] { return narrow<BFloat16>(draw_normal(1)); });
    const Guarded<float> q(head_count * query_count * depth, normal), out(head_count * query_count * depth),
        new_keys(query_count * depth, normal), sinks(head_count, normal);
    const auto get_heads = [&](float* data) { return HeadTensor{data, DType::F32, 0, query_count * depth, depth}; };
    const HeadTensor cached{cache.data, DType::BF16, 0, 0, depth};
    const AttentionProblem problem{.batch_size = 1,
                                   .head_count = head_count,
                                   .key_head_count = 1,
                                   .query_count = query_count,
                                   .key_count = key_count,
                                   .depth = depth,
                                   .value_depth = depth,
                                   .query = get_heads(q.data),
                                   .out = get_heads(out.data),
                                   .key = cached,
                                   .value = cached,
                                   .new_key = get_heads(new_keys.data),
                                   .new_value = get_heads(new_keys.data),
                                   .scale = 0.25f,
                                   .soft_cap = 2,
                                   .sinks = {sinks.data, DType::F32, 1}};
    cpu::run_in_thread_team(make_threads(2),
                            [&](const cpu::Threads& team) { cpu::CpuBackend(kernel, team).run(problem); });

    for (int64_t i = 0; i < query_count * depth; ++i)
      EXPECT(cache[(key_count - query_count) * depth + i] == narrow<BFloat16>(new_keys[i]), i);
    for (int64_t row = 0; row < head_count * query_count; ++row) {
      std::vector<double> sums(depth);
      double total = std::exp(sinks[row / query_count]);
      for (int64_t j = 0; j < key_count; ++j) {
        double score = 0;
        for (int64_t d = 0; d < depth; ++d) score += q[row * depth + d] * double{widen<BFloat16>(cache[j * depth + d])};
        const double weight = std::exp(2 * std::tanh(score / 8));
        total += weight;
        for (int64_t d = 0; d < depth; ++d) sums[d] += weight * widen<BFloat16>(cache[j * depth + d]);
      }
      for (int64_t d = 0; d < depth; ++d) EXPECT(std::abs(out[row * depth + d] - sums[d] / total) < 1e-5, row, ", ", d);
    }
  }
}

}  // namespace
}  // namespace qlx::testing
