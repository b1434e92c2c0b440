// Arithmetic on shapes and strides.
#pragma once

#include <optional>

#include "core/operands.h"
#include "torch/tensor.h"

namespace qlx::ops {

inline Sizes get_leading_dims(Sizes sizes) { return sizes.first(sizes.size() - 1); }
int64_t multiply_sizes(Sizes sizes);
// The single stride that traverses these dimensions in row-major order, if there is one.
std::optional<int64_t> find_flat_stride(Sizes sizes, Sizes strides);
// A tensor's strides when it is broadcast to `target`, if it can be.
std::optional<Dims> broadcast_strides(Sizes sizes, Sizes strides, Sizes target);

// Merges the dimensions whose strides are compatible in every view. The views' strides are given beside them.
struct Strided {
  View* view;
  Sizes strides;
};
Shape merge_dimensions(Sizes sizes, std::span<const Strided> operands, bool sort_by_first);

}  // namespace qlx::ops
