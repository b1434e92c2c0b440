// The rotation of core/row_quantization.h, for a block that adjacent work-items hold as one chunk each.
#pragma once

#include "core/row_quantization.h"
#include "sycl/device/chunks.h"

namespace qlx::xpu {

// The stages run in apply_hadamard's order, so that the sums round as on the CPU.
QLX_INLINE Chunk apply_hadamard_across_lanes(Chunk values) {
  const sycl::sub_group lanes = get_item().get_sub_group();
  QLX_FOR_EACH(stage, __builtin_ctz(kRotationBlock)) {
    const int distance = 1 << stage, lane_distance = distance / kChunkSize;
    const Chunk before = values;
    QLX_FOR_EACH(i, kChunkSize) {
      const float own = before[i];
      const float partner =
          lane_distance ? sycl::permute_group_by_xor(lanes, own, lane_distance) : before[i ^ distance];
      values[i] = (lanes.get_local_linear_id() * kChunkSize + i) & distance ? partner - own : partner + own;
    }
  }
  return values;
}

// Rotates the chunk at `column`, unless it is in the incomplete last block. The whole sub-group must call it.
template <bool Inverse>
QLX_INLINE Chunk rotate_chunk(Chunk values, int32_t column, int32_t depth) {
  Chunk factors;
  QLX_FOR_EACH(i, kChunkSize) factors[i] = get_rotation_factor(column % kRotationBlock + i);
  const Chunk rotated =
      Inverse ? apply_hadamard_across_lanes(values) * factors : apply_hadamard_across_lanes(values * factors);
  return column < depth / kRotationBlock * kRotationBlock ? rotated : values;
}

// Calls `visit(column)` for this work-item's chunks of a row that its work-group shares. Sub-groups stay converged.
template <class Visitor>
QLX_INLINE void for_each_chunk(int64_t depth, Visitor visit) {
  const int32_t end = get_row_buffer_size(depth), step = get_item().get_local_range(0) * kChunkSize;
#pragma unroll 1
  for (int32_t column = get_item().get_local_id(0) * kChunkSize; column < end; column += step) visit(column);
}

}  // namespace qlx::xpu
