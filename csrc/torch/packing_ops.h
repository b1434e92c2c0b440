// Packed weights of every format: creating them, reading them back, and checking them as arguments.
#pragma once

#include "torch/format_code.h"

namespace qlx::ops {

// The arguments that describe one packed weight.
struct PackedArguments {
  const Tensor& packed;
  int64_t format, out_features, in_features;
};

enum class Stacking { Single, Stacked, Either };

Weight read_packed_weight(Call& call, const PackedArguments& arguments, Stacking stacking);

// The offsets of the scales and the zero points, and the size, in bytes.
std::tuple<int64_t, int64_t, int64_t> get_packed_weight_offsets(int64_t format, int64_t out_features,
                                                                int64_t in_features);
int64_t get_packed_weight_bytes(int64_t format, int64_t out_features, int64_t in_features);

Tensor pack_weight(Call& call, const Tensor& values, const Tensor& scales, const OptionalTensor& zero_points,
                   int64_t format, int64_t in_features);
std::tuple<Tensor, Tensor, Tensor> unpack_weight(Call& call, const Tensor& packed, int64_t format, int64_t out_features,
                                                 int64_t in_features, int64_t first_row, int64_t row_count);

}  // namespace qlx::ops
