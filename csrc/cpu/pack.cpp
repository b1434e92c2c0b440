// Weights into and out of Layout::Panels.
#include "cpu/pack.h"

#include <cstring>

#include "cpu/backend.h"
#include "cpu/scratch.h"

namespace qlx::cpu {
namespace {

// A panel is the transpose of its 16 rows, in elements of this size.
int64_t get_panel_element_bytes(const WeightFormat& format) {
  return format.value_type == ValueType::Fp8E4M3 ? 1 : kDepthGroup;
}

// Exchanges the bits under `mask` with those `distance` above them.
uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

// Converts values between the portable encoding and the panels' encoding, in place.
void convert_encoding(const WeightFormat& format, bool to_packed, uint8_t* bytes, int64_t byte_count) {
  const auto convert_words = [&](auto convert) {
    for (int64_t line = 0; line < byte_count; line += 32) {
      uint32_t words[8];
      std::memcpy(words, bytes + line, sizeof(words));
      for (uint32_t& word : words) word = convert(word);
      std::memcpy(bytes + line, words, sizeof(words));
    }
  };
  if (format.value_type == ValueType::Int4 && to_packed) {
    convert_words([](uint32_t word) { return swap_bits(swap_bits(word, 0xff00, 8), 0xf000f0, 4); });
  } else if (format.value_type == ValueType::Int4) {
    convert_words([](uint32_t word) { return swap_bits(swap_bits(word, 0xf000f0, 4), 0xff00, 8); });
  } else if (format.value_type == ValueType::Int8 && format.group_size != 0) {
    convert_words([](uint32_t word) { return word ^ kGroupedInt8Bias * 0x01010101u; });
  }
}

// The scales or zero points of one channel. `offset` is that of PackedOffsets.
StridedOperand locate_group_values(const Weight& w, const PackedOffsets& offsets, int64_t offset, DType dtype,
                                   int64_t expert, int64_t channel) {
  if (dtype == DType::Other) return {};
  const int8_t* start = w.data + expert * w.expert_stride + offset;
  if (w.format.group_size == 0) return {advance(start, dtype, channel), dtype, 0};
  return {advance(start + channel / kPanelWidth * offsets.stride, dtype, channel % kPanelWidth), dtype, kPanelWidth};
}

void copy_strided(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t count, DType dtype) {
  const auto copy = [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i)
      static_cast<T*>(to)[i * to_stride] = static_cast<const T*>(from)[i * from_stride];
  };
  const int64_t bytes = get_element_bytes(dtype);
  bytes == 1 ? copy(uint8_t{}) : bytes == 2 ? copy(uint16_t{}) : copy(uint32_t{});
}

// `plain` has the portable values, with strides in bytes. Per-channel formats get sums; only int8 uses them.
void pack_panel(const Loops& loops, const Weight& plain, int64_t panel, const PackedOffsets& offsets, int8_t* packed) {
  const int64_t row_bytes = get_value_bytes(plain.format, get_padded_depth(plain.depth)),
                used_bytes = get_value_bytes(plain.format, plain.depth), first = panel * kPanelWidth,
                channel_count = minimum(kPanelWidth, plain.channel_count - first);
  auto* rows = get_scratch<uint8_t>(Scratch::WeightRow, kPanelWidth * row_bytes);
  std::memset(rows, 0, kPanelWidth * row_bytes);
  const int8_t* from = plain.data + first * plain.channel_stride;
  if (plain.channel_stride == 1) {
    loops.transpose(from, plain.depth_stride, rows, row_bytes, used_bytes, channel_count, 1);
  } else {
    for (int64_t n = 0; n < channel_count && used_bytes > 0; ++n, from += plain.channel_stride) {
      if (plain.depth_stride == 1) {
        std::memcpy(rows + n * row_bytes, from, used_bytes);
      } else {
        copy_strided(from, plain.depth_stride, rows + n * row_bytes, 1, used_bytes, DType::I8);
      }
    }
  }
  for (int64_t n = 0; n < kPanelWidth && plain.format.group_size == 0; ++n) {
    int32_t sum = 0;
    for (int64_t k = 0; k < row_bytes; k += kDepthBlock) {
      for (int i = 0; i < kDepthBlock; ++i) sum += static_cast<int8_t>(rows[n * row_bytes + k + i]);
    }
    std::memcpy(packed + get_channel_sums_offset(plain.channel_count, plain.depth) + (first + n) * sizeof(sum), &sum,
                sizeof(sum));
  }
  std::memset(packed + panel * offsets.stride, 0, offsets.values);
  convert_encoding(plain.format, true, rows, kPanelWidth * row_bytes);
  const int64_t element_bytes = get_panel_element_bytes(plain.format);
  loops.transpose(rows, row_bytes / element_bytes, packed + panel * offsets.stride + offsets.values, kPanelWidth,
                  kPanelWidth, row_bytes / element_bytes, element_bytes);
}

// Copies one row's scales and zero points in the problem's direction. `row` counts the portable tensors' rows.
void copy_group_values(const PackingProblem& p, const PanelReader& reader, int64_t expert, int64_t channel,
                       int64_t row) {
  const int64_t count = get_group_count(p.weight.format, p.weight.depth);
  for (const auto& [packed, tensor] : {std::pair(reader.get_scales(expert, channel), p.scales),
                                       std::pair(reader.get_zero_points(expert, channel), p.zero_points)}) {
    if (!packed.data || count == 0) continue;
    void* portable = advance(tensor, packed.dtype, row * count);
    if (p.to_packed) {
      copy_strided(portable, 1, const_cast<void*>(packed.data), packed.stride, count, packed.dtype);
    } else {
      copy_strided(packed.data, packed.stride, portable, 1, count, packed.dtype);
    }
  }
}

void pack_experts(const Loops& loops, const Threads& threads, const PackingProblem& p) {
  const Weight& w = p.weight;
  const PackedOffsets offsets = get_packed_offsets(w);
  const PanelReader reader(w);
  const int64_t panel_count = ceil_div(w.channel_count, kPanelWidth), row_bytes = get_value_bytes(w.format, w.depth);
  const auto get_packed = [&](int64_t expert) { return const_cast<int8_t*>(w.data) + expert * w.expert_stride; };
  for (int64_t expert = 0; expert < w.expert_count && w.format.group_size == 0; ++expert)
    std::memset(get_packed(expert) + offsets.scales, 0, offsets.byte_count - offsets.scales);
  for_each_range(threads, w.expert_count * panel_count, offsets.stride, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t expert = i / panel_count, panel = i % panel_count, first_row = expert * w.channel_count;
      const Weight plain{static_cast<const int8_t*>(p.values) + first_row * row_bytes,
                         Layout::Plain,
                         w.channel_count,
                         w.depth,
                         row_bytes,
                         1,
                         w.format};
      pack_panel(loops, plain, panel, offsets, get_packed(expert));
      for (int64_t n = panel * kPanelWidth; n < minimum((panel + 1) * kPanelWidth, w.channel_count); ++n)
        copy_group_values(p, reader, expert, n, first_row + n);
    }
  });
}

}  // namespace

void PanelReader::read_values(int64_t expert, int64_t channel, uint8_t* to) const {
  const int64_t element_bytes = get_panel_element_bytes(weight_.format),
                row_bytes = get_value_bytes(weight_.format, get_padded_depth(weight_.depth));
  const int8_t* from = weight_.data + expert * weight_.expert_stride + channel / kPanelWidth * offsets_.stride +
                       offsets_.values + channel % kPanelWidth * element_bytes;
  if (element_bytes == 1) return copy_strided(from, kPanelWidth, to, 1, row_bytes, DType::U8);
#pragma GCC unroll 8
  for (int64_t k = 0; k < row_bytes; k += kDepthGroup) std::memcpy(to + k, from + k * kPanelWidth, kDepthGroup);
  convert_encoding(weight_.format, false, to, row_bytes);
}

StridedOperand PanelReader::get_scales(int64_t expert, int64_t channel) const {
  return locate_group_values(weight_, offsets_, offsets_.scales, weight_.format.scale_dtype, expert, channel);
}

StridedOperand PanelReader::get_zero_points(int64_t expert, int64_t channel) const {
  return locate_group_values(weight_, offsets_, offsets_.zero_points, offsets_.zero_point_dtype, expert, channel);
}

void CpuBackend::pack(const Weight& plain, int8_t* packed, int64_t bytes) {
  const PackedOffsets offsets = get_cpu_offsets(plain.format, plain.channel_count, plain.depth);
  const int64_t used_bytes = get_panels_layout_bytes(plain.channel_count, plain.depth);
  std::memset(packed + used_bytes, 0, bytes - used_bytes);
  for_each_range(threads_, ceil_div(plain.channel_count, kPanelWidth), offsets.stride, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) pack_panel(kernel_.loops, plain, panel, offsets, packed);
  });
}

void CpuBackend::unpack(const Weight& packed, int8_t* out) {
  run(PackingProblem{.weight = packed, .row_count = packed.channel_count, .values = out});
}

void CpuBackend::run(const PackingProblem& p) {
  if (p.to_packed) return pack_experts(kernel_.loops, threads_, p);
  const Weight& w = p.weight;
  const PanelReader reader(w);
  const int64_t row_bytes = get_value_bytes(w.format, w.depth);
  for_each_range(threads_, w.expert_count * p.row_count, row_bytes, [&](int64_t begin, int64_t end) {
    auto* buffer = get_scratch<uint8_t>(Scratch::WeightRow, get_padded_depth(w.depth));
    for (int64_t row = begin; row < end; ++row) {
      const int64_t expert = row / p.row_count, channel = p.first_row + row % p.row_count;
      reader.read_values(expert, channel, buffer);
      if (row_bytes > 0) std::memcpy(static_cast<uint8_t*>(p.values) + row * row_bytes, buffer, row_bytes);
      if (p.scales) copy_group_values(p, reader, expert, channel, row);
    }
  });
}

}  // namespace qlx::cpu
