// Packing, unpacking and decoding of weights in Layout::PaddedRows.
#include "sycl/backend.h"

namespace qlx::xpu {

PackedWeight describe_packed_weight(const Weight& weight) {
  const PackedOffsets offsets = get_packed_offsets(weight);
  const bool has_zero_points = weight.format.zero_point_type != ZeroPointType::None;
  return {.values = weight.data,
          .scales = {weight.data + offsets.scales, weight.format.scale_dtype, 1},
          .zero_points = {has_zero_points ? weight.data + offsets.zero_points : nullptr, offsets.zero_point_dtype, 1},
          .channel_count = weight.channel_count,
          .row_stride = offsets.stride,
          .expert_count = weight.expert_count,
          .expert_stride = weight.expert_stride,
          .depth = static_cast<int32_t>(weight.depth),
          .format = weight.format};
}

void XpuBackend::pack(const Weight& plain, int8_t* packed, int64_t byte_count) {
  clear(packed, byte_count);
  if (plain.depth == 0) return;
  run(ElementwiseProblem{
      .shape = {2, {plain.channel_count, plain.depth}},
      .src = {const_cast<int8_t*>(plain.data), DType::I8, {plain.channel_stride, plain.depth_stride}},
      .dst = {packed, DType::I8, {get_padded_row_stride(plain.depth), 1}},
      .round_last = true});
}

void XpuBackend::unpack(const Weight& packed, int8_t* rows) {
  copy(DType::I8, {1, packed.channel_count, packed.depth}, {packed.data, {0, packed.channel_stride, 1}},
       {rows, {0, packed.depth, 1}});
}

void XpuBackend::run(const PackingProblem& p) {
  const PackedWeight w = describe_packed_weight(p.weight);
  if (p.to_packed)
    clear(const_cast<int8_t*>(w.values),
          (w.expert_count - 1) * w.expert_stride + get_packed_offsets(p.weight).byte_count);
  // Between contiguous [E, rows, columns] and the packed part, whose element (n, c) is at n * row_stride + c *
  // column_stride.
  const auto copy_part = [&](const StridedOperand& part, const void* portable_data, int64_t column_count,
                             int64_t row_stride, int64_t column_stride, uint32_t xor_mask) {
    if (!part.data) return;
    const StridedArray portable{portable_data, {p.row_count * column_count, column_count, 1}};
    const StridedArray packed{advance(part.data, part.dtype, p.first_row * row_stride),
                              {w.expert_stride / get_element_bytes(part.dtype), row_stride, column_stride}};
    copy(part.dtype, {w.expert_count, p.row_count, column_count}, p.to_packed ? portable : packed,
         p.to_packed ? packed : portable, xor_mask);
  };
  const int64_t group_count = get_group_count(w.format, w.depth);
  copy_part({w.values, DType::U8}, p.values, get_value_bytes(w.format, w.depth), w.row_stride, 1,
            get_xpu_xor_mask(w.format));
  copy_part(w.scales, p.scales, group_count, 1, w.channel_count, 0);
  copy_part(w.zero_points, p.zero_points, group_count, 1, w.channel_count, 0);
}

void XpuBackend::run(const EmbeddingProblem& p) {
  const EmbeddingArguments arguments{
      describe_packed_weight(p.weight), p.indices, p.row_sums, p.factors, p.out, p.rotate};
  launch_per_row(KernelId::embedding, arguments, p.index_count, p.weight.depth);
}

}  // namespace qlx::xpu
