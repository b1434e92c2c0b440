// The int8 and fp8 weights of `prepack`, whose shape encodes their layout, N and K.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

Dims get_packed_shape(Layout layout, int64_t channels, int64_t depth);

// `depth` is the K that the activations have.
Weight read_weight(Call& call, const char* name, const Tensor& weight, int64_t depth, bool accept_plain, DType dtype);

Tensor qlinear_prepack(Call& call, const Tensor& weight, const std::optional<Dims>& x_shape);
Tensor unpack(Call& call, const Tensor& packed);
// `first_row` is a multiple of kPanelWidth.
Tensor unpack_rows(Call& call, const Tensor& packed, int64_t first_row, int64_t row_count);

}  // namespace qlx::ops
