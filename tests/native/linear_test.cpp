#include <bit>
#include <cmath>

#include "cpu/partition.h"
#include "harness.h"

namespace qlx::testing {
namespace {

struct Case {
  int64_t rows, depth, channels, thread_count;
  bool is_unsigned, has_zero_points, plain;
};

// With scales of 1 the output is the integer sum, rounded once to float32.
template <class MakeX, class MakeW>
void check_product(const cpu::Kernel& kernel, const Case& c, MakeX make_x, MakeW make_w) {
  cpu::CpuBackend backend(kernel, make_threads(c.thread_count));
  const Guarded<uint8_t> x(c.rows * c.depth, make_x);
  const Guarded<int8_t> w(c.channels * c.depth, make_w), packed(get_panels_layout_bytes(c.channels, c.depth)),
      unpacked(c.channels * c.depth);
  const Guarded<int32_t> x_zero(c.rows, [&] { return c.has_zero_points * draw_integer(0, 127); });
  const Guarded<int8_t> w_zero(c.channels, [&] { return c.has_zero_points * draw_integer(-128, 127); });
  const Guarded<float> out(c.rows * c.channels);
  const Weight plain{w.data, Layout::Plain, c.channels, c.depth, c.depth, 1},
      panels{packed.data, Layout::Panels, c.channels, c.depth};
  backend.pack(plain, packed.data, get_panels_layout_bytes(c.channels, c.depth));
  backend.unpack(panels, unpacked.data);
  EXPECT(std::equal(w.data, w.data + c.channels * c.depth, unpacked.data), c.channels, " x ", c.depth);

  const DType dtype = c.is_unsigned ? DType::U8 : DType::I8;
  const Activations in{.x = {x.data, dtype, c.depth},
                       .row_count = c.rows,
                       .depth = c.depth,
                       .quantized = dtype,
                       .scale = make_scalar_operand(1),
                       .zero_point = {x_zero.data, DType::I32, c.has_zero_points}};
  const Layer layer{.weight = c.plain ? plain : panels,
                    .scale = make_scalar_operand(1),
                    .zero_point = {w_zero.data, DType::I8, 1},
                    .out = {out.data, DType::F32, c.channels}};
  backend.run(LinearProblem{in, &layer, 1});
  for (int64_t m = 0; m < c.rows; ++m) {
    for (int64_t n = 0; n < c.channels; ++n) {
      int64_t sum = 0;
      for (int64_t k = 0; k < c.depth; ++k) {
        const uint8_t byte = x[m * c.depth + k];
        sum += ((c.is_unsigned ? byte : static_cast<int8_t>(byte)) - x_zero[m]) * (w[n * c.depth + k] - w_zero[n]);
      }
      EXPECT(out[m * c.channels + n] == static_cast<float>(sum), c.rows, " x ", c.depth, " x ", c.channels, " at ", m,
             ", ", n);
    }
  }
}

TEST(products_are_exact) {
  for (int i = 0; i < 60; ++i) {
    const Case c{i < 20 ? i + 1 : draw_integer(1, 110),
                 draw_choice({0, 1, 5, 64, 67, 130, 300}),
                 draw_choice({1, 16, 17, 33, 64, 100, 200}),
                 draw_choice({1, 2, 5, 64}),
                 i % 2 == 0,
                 i % 3 == 0,
                 i % 7 == 0};
    // Uniform bytes, or bell-shaped ones as in real models.
    const auto draw_bell_shaped = [] { return std::lround(clamp(draw_normal(40), -128.f, 127.f)); };
    check_product(
        kernel, c, [&] { return i % 4 == 0 ? draw_integer(0, 255) : draw_bell_shaped() + 128 * c.is_unsigned; },
        [&] { return i % 4 == 0 ? draw_integer(-128, 127) : draw_bell_shaped(); });
  }
}

TEST(extreme_values_do_not_saturate) {
  for (int64_t rows : {1, 5, 33}) {
    for (int weight : {-128, 127}) {
      for (int activation : {0, 64, 192, 255}) {
        check_product(
            kernel, {rows, rows == 33 ? 320 : kMaxDepth, 3, 1, true}, [=] { return activation; },
            [=] { return weight; });
      }
    }
  }
}

// Alternating signs have no large pair sums, so these rows take the fastest AVX2 tile and overflow its int16 sums.
TEST(large_spans_are_exact) {
  for (int64_t depth : {20, 1030, 2100}) {
    for (int magnitude : {63, 64, 65, 127}) {
      int64_t x_index = 0, w_index = 0;
      check_product(
          kernel, {7, depth, 40, 1}, [&] { return x_index++ % 2 ? -magnitude : magnitude; },
          [&] { return w_index++ % 2 ? -magnitude - 1 : magnitude; });
    }
  }
}

TEST(multiple_row_blocks_and_shared_rows) {
  const auto draw_byte = [] { return draw_integer(0, 255); };
  check_product(kernel, {2500, 20, 40, 2, true, true}, draw_byte, draw_byte);
  check_product(kernel, {70, 20000, 2, 1}, draw_byte, draw_byte);
}

TEST(float_layers_with_norm_rotation_and_gate) {
  constexpr int64_t kRows = 37, kDepth = 1100, kChannels = 70;
  cpu::CpuBackend backend(kernel, make_threads(3));
  const Guarded<float> x(kRows * kDepth, [] { return draw_normal(2); }), normalized(kRows * kDepth), scales(kRows),
      out(kRows * kChannels);
  const Guarded<int8_t> w(kChannels * kDepth, [] { return draw_integer(-128, 127); }),
      packed(get_panels_layout_bytes(kChannels, kDepth)), q(kRows * kDepth);
  backend.pack({w.data, Layout::Plain, kChannels, kDepth, kDepth, 1}, packed.data,
               get_panels_layout_bytes(kChannels, kDepth));
  const Activations in{.x = {x.data, DType::F32, kDepth},
                       .row_count = kRows,
                       .depth = kDepth,
                       .norm = {.kind = NormKind::Rms, .out = {normalized.data, DType::F32, kDepth}},
                       .rotate = true,
                       .dynamic = true};
  const Weight weight{packed.data, Layout::Panels, kChannels, kDepth};
  const Layer layers[] = {
      {.weight = weight, .scale = make_scalar_operand(1e-3f), .post_op = {FunctionKind::Tanh}},
      {.weight = weight, .scale = make_scalar_operand(1e-3f), .out = {out.data, DType::F32, kChannels}}};
  backend.run(LinearProblem{in, layers, 2, true});
  backend.run(RowQuantizationProblem{in, {q.data, DType::I8, kDepth}, scales.data});
  for (int64_t m = 0; m < kRows; ++m) {
    double squares = 0;
    for (int64_t k = 0; k < kDepth; ++k) squares += x[m * kDepth + k] * x[m * kDepth + k];
    for (int64_t k = 0; k < kDepth; ++k) {
      double rotated = k >= kDepth / 64 * 64 ? x[m * kDepth + k] : 0;
      for (int i = 0; i < 64 && k < kDepth / 64 * 64; ++i) {
        rotated += x[m * kDepth + k / 64 * 64 + i] *
                   ((std::popcount(unsigned(i & k)) + (0x6a09e667f3bcc908 >> i)) % 2 ? -0.125 : 0.125);
      }
      EXPECT(std::abs(rotated / std::sqrt(squares / kDepth) / scales[m] - q[m * kDepth + k]) < 0.501, m, ", ", k);
    }
    for (int64_t n = 0; n < kChannels; ++n) {
      double y = 0;
      for (int64_t k = 0; k < kDepth; ++k) y += 1e-3 * scales[m] * q[m * kDepth + k] * w[n * kDepth + k];
      EXPECT(std::abs(out[m * kChannels + n] - y * std::tanh(y)) < 1e-6 * (1 + std::abs(y)), m, ", ", n);
    }
  }
}

TEST(work_balances_on_many_cores) {
  const cpu::Workload workloads[] = {{1, 49152, 4096},  {16, 4096, 4096},   {128, 3072, 768},
                                     {2048, 384, 1536}, {8192, 8192, 8192}, {100000, 64, 512}};
  for (cpu::Workload work : workloads) {
    for (int64_t core_count : {2, 6, 16, 56, 64}) {
      work.has_float_input = true;
      const cpu::Partition partition = cpu::choose_partition(work, kernel.per_channel, core_count);
      const int64_t largest =
          cpu::partition_range(work.row_count, cpu::kRowGranule, partition.row_parts, 0).end *
          cpu::partition_range(work.column_count, cpu::kColumnGranule, partition.column_parts, 0).end;
      EXPECT(partition.row_parts * partition.column_parts <= core_count, work.row_count, " rows on ", core_count);
      EXPECT(largest * core_count <= 1.35 * work.row_count * work.column_count, work.row_count, " x ",
             work.column_count, " on ", core_count);
    }
  }
}

}  // namespace
}  // namespace qlx::testing
