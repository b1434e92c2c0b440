// The loops around the product, which are compiled once per vector width.
#include <cmath>
#include <numbers>
#include <numeric>

#include "harness.h"

namespace qlx::testing {
namespace {

ElementwiseProblem make_flat_problem(int64_t count, void* from, DType from_dtype, void* to, DType to_dtype) {
  return {.shape = {1, {count}},
          .src = {from, from_dtype, {1}},
          .dst = {to, to_dtype, {1}},
          .range = get_integer_range(to_dtype)};
}

TEST(functions_match_the_c_library) {
  using enum FunctionKind;
  const std::pair<Function, double (*)(double)> cases[] = {
      {{Exp}, [](double x) { return std::exp(x); }},
      {{Log}, [](double x) { return std::log(x); }},
      {{Tanh}, [](double x) { return std::tanh(x); }},
      {{Sqrt}, [](double x) { return std::sqrt(x); }},
      {{Round}, [](double x) { return std::nearbyint(x); }},
      {{Elu, 1}, [](double x) { return x > 0 ? x : std::expm1(x); }},
      {{Swish, 1}, [](double x) { return x / (1 + std::exp(-x)); }},
      {{SoftRelu, 1}, [](double x) { return std::log1p(std::exp(x)); }},
      {{Mish}, [](double x) { return x * std::tanh(std::log1p(std::exp(x))); }},
      {{Pow, 1, 1.75}, [](double x) { return std::pow(x, 1.75); }},
      {{HardSwish, 0.25, 0.5}, [](double x) { return x * std::fmin(std::fmax(x / 4 + 0.5, 0), 1); }},
      {{GeluErf}, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
  };
  constexpr int64_t kCount = 3001;
  const Guarded<float> x(kCount, [] { return draw_normal(draw_choice({0.1f, 2.f, 15.f})); }), y(kCount),
      derivative(kCount), ones(kCount, [] { return 1; });
  for (const auto& [function, exact] : cases) {
    ElementwiseProblem p = make_flat_problem(kCount, x.data, DType::F32, y.data, DType::F32);
    p.function = function;
    cpu::CpuBackend(kernel, make_threads(1)).run(p);
    p.dst.data = derivative.data;
    p.gradient = {ones.data, DType::F32, {1}};
    cpu::CpuBackend(kernel, make_threads(1)).run(p);
    for (int64_t i = 0; i < kCount; ++i) {
      const double expected = exact(x[i]), step = std::abs(x[i]) * 1e-7,
                   expected_derivative = (exact(x[i] + step) - exact(x[i] - step)) / (2 * step);
      EXPECT(std::isnan(expected) ? std::isnan(y[i])
                                  : std::abs(y[i] - expected) <= 5e-7 * std::fmax(1, std::abs(expected)),
             int(function.kind), " at ", x[i]);
      EXPECT(std::isnan(expected) ||
                 std::abs(derivative[i] - expected_derivative) <= 1e-4 * std::fmax(1, std::abs(expected_derivative)),
             int(function.kind), " at ", x[i]);
    }
  }
}

TEST(quantization_with_transposition) {
  for (int i = 0; i < 20; ++i) {
    const int64_t rows = draw_integer(1, 200), columns = draw_integer(1, 200);
    const Guarded<float> x(
        rows * columns, [] { return draw_integer(0, 50) ? draw_normal(50) : draw_choice({kNan, kInfinity, -1e30f}); });
    const Guarded<float> scales(columns, [] { return draw_choice({0.25f, 1.f, 2.f}); });
    const Guarded<int8_t> q(rows * columns), round_trip(rows * columns);
    cpu::CpuBackend backend(kernel, make_threads(draw_integer(1, 4)));
    backend.run(ElementwiseProblem{.shape = {2, {rows, columns}},
                                   .src = {x.data, DType::F32, {1, rows}},
                                   .dst = {q.data, DType::I8, {columns, 1}},
                                   .dst_scale = {{scales.data, DType::F32, {0, i % 2}}},
                                   .dst_zero_point = {{}, 3},
                                   .range = get_integer_range(DType::I8)});
    backend.run(ElementwiseProblem{.shape = {2, {columns, rows}},
                                   .src = {q.data, DType::I8, {1, columns}},
                                   .dst = {round_trip.data, DType::I8, {rows, 1}}});
    for (int64_t index = 0; index < rows * columns; ++index) {
      EXPECT(round_trip[index] ==
                 std::fmin(std::fmax(std::nearbyint(x[index] / scales[i % 2 * (index / rows)]) + 3, -128), 127),
             x[index]);
    }
  }
}

TEST(narrow_floats_round_to_an_adjacent_value) {
  constexpr int64_t kCount = 4099;
  const Guarded<float> x(kCount, [] { return draw_choice({-1, 1}) * (1 + std::abs(draw_normal(30))); }), y(kCount);
  for (auto [dtype, mantissa] : {std::pair(DType::BF16, 7), {DType::F16, 10}, {DType::E4M3, 3}, {DType::E5M2, 2}}) {
    for (bool stochastic : {false, true}) {
      const Guarded<uint8_t> narrow(kCount * get_element_bytes(dtype));
      ElementwiseProblem narrowing = make_flat_problem(kCount, x.data, DType::F32, narrow.data, dtype);
      narrowing.stochastic = stochastic;
      cpu::CpuBackend backend(kernel, make_threads(2));
      backend.run(narrowing);
      backend.run(make_flat_problem(kCount, narrow.data, dtype, y.data, DType::F32));
      for (int64_t i = 0; i < kCount; ++i) {
        const double step = std::ldexp(1, std::ilogb(x[i]) - mantissa);
        EXPECT(stochastic ? std::abs(y[i] - x[i]) < step : y[i] == std::nearbyint(x[i] / step) * step, x[i]);
      }
    }
  }
}

TEST(microscaling_round_trips_representable_values) {
  constexpr int64_t kBlocks = 37, kCount = kBlocks * 32;
  const Guarded<float> x(kCount, [] { return draw_choice({-6., -1.5, 0., 0.5, 4.}) / 1024; }), y(kCount);
  for (DType dtype : {DType::E4M3, DType::E5M2, DType::E2M1x2}) {
    const Guarded<uint8_t> values(dtype == DType::E2M1x2 ? kCount / 2 : kCount), scales(kBlocks);
    cpu::CpuBackend backend(kernel, make_threads(2));
    backend.run(MicroscalingProblem{true, kBlocks, x.data, DType::F32, dtype, values.data, scales.data});
    backend.run(MicroscalingProblem{false, kBlocks, y.data, DType::F32, dtype, values.data, scales.data});
    EXPECT(std::equal(x.data, x.data + kCount, y.data), int(dtype));
  }
}

TEST(permutation_moves_whole_rows) {
  for (int64_t bytes : {1, 2, 4, 8, 11, 4000}) {
    constexpr int64_t kRows = 50;
    const Guarded<char> x(kRows * bytes, [] { return draw_integer(0, 99); }), y(kRows * bytes);
    const Guarded<int32_t> indices(kRows, [] { return draw_integer(0, kRows - 1); });
    cpu::CpuBackend(kernel, make_threads(3))
        .run(PermutationProblem{x.data, y.data, kRows, bytes, bytes, {indices.data}});
    for (int64_t index = 0; index < kRows * bytes; ++index)
      EXPECT(y[index] == x[indices[index / bytes] * bytes + index % bytes], bytes);
  }
}

TEST(attention_matches_float64) {
  for (int64_t queries : {1, 3, 20, 70}) {
    const int64_t keys = draw_integer(1, 150), depth = draw_choice({5, 32});
    const auto normal = [] { return draw_normal(1); };
    const Guarded<float> q(queries * depth, normal), k(keys * depth, normal), out(queries * depth);
    const Guarded<uint8_t> allowed(queries * keys, [] { return draw_integer(0, 1); });
    const auto heads = [&](const Guarded<float>& values) { return HeadTensor{values.data, DType::F32, 0, 0, depth}; };
    cpu::CpuBackend(kernel, make_threads(2))
        .run(AttentionProblem{.batch_size = 1,
                              .head_count = 1,
                              .key_head_count = 1,
                              .query_count = queries,
                              .key_count = keys,
                              .depth = depth,
                              .value_depth = depth,
                              .query = heads(q),
                              .out = heads(out),
                              .key = heads(k),
                              .value = heads(k),
                              .mask = {{allowed.data, DType::U8, 0, 0, keys}},
                              .scale = 0.25f});
    for (int64_t i = 0; i < queries; ++i) {
      std::vector<double> weighted_sum(depth);
      double total = 1e-300;
      for (int64_t j = 0; j < keys; ++j) {
        const double weight = allowed[i * keys + j] *
                              std::exp(std::inner_product(&q[i * depth], &q[i * depth] + depth, &k[j * depth], 0.) / 4);
        total += weight;
        for (int64_t d = 0; d < depth; ++d) weighted_sum[d] += weight * k[j * depth + d];
      }
      for (int64_t d = 0; d < depth; ++d)
        EXPECT(std::abs(out[i * depth + d] - weighted_sum[d] / total) < 1e-5, i, ", ", d);
    }
  }
}

}  // namespace
}  // namespace qlx::testing
