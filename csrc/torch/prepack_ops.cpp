#include "torch/prepack_ops.h"

#include <algorithm>

#include "torch/format_code.h"

namespace qlx::ops {
namespace {

void require_depth(const char* name, int64_t depth) {
  QLX_REQUIRE(depth <= kMaxDepth, name, " has K = ", depth, "; accepted: at most ", kMaxDepth);
}

WeightFormat get_format(const Tensor& weight) {
  return {weight.dtype() == DType::E4M3 ? ValueType::Fp8E4M3 : ValueType::Int8};
}

// Finds K, which needs a search unless it is `expected_depth`.
Weight read_packed(Call& call, const char* name, const Tensor& packed, int64_t expected_depth) {
  const Sizes sizes = packed.sizes();
  const auto layout = static_cast<Layout>(sizes.size());
  const bool is_well_formed = layout >= Layout::Panels && layout <= Layout::Rows &&
                              std::ranges::all_of(sizes.subspan(2), [](int64_t s) { return s == 1; });
  const int64_t depth = !is_well_formed ? -1
                        : get_packed_row_bytes(layout, sizes[0], expected_depth) == sizes[1]
                            ? expected_depth
                            : find_packed_depth(layout, sizes[0], sizes[1]);
  QLX_REQUIRE(depth >= 0, name, " has shape ", ShapeFormatter{sizes},
              ", which is not a packed weight; accepted: what prepack returns");
  require_layout(call, name, layout, "move the plain weight, then prepack it");
  const int64_t stride = layout == Layout::PaddedRows ? get_padded_row_stride(depth) : depth;
  return {static_cast<const int8_t*>(call.contiguous(packed).input_data()),
          layout,
          sizes[0],
          depth,
          stride,
          1,
          get_format(packed)};
}

}  // namespace

Dims get_packed_shape(Layout layout, int64_t channels, int64_t depth) {
  Dims shape(static_cast<size_t>(layout), 1);
  shape[0] = channels;
  shape[1] = get_packed_row_bytes(layout, channels, depth);
  return shape;
}

Weight read_weight(Call& call, const char* name, const Tensor& weight, int64_t depth, bool accept_plain, DType dtype) {
  call.require(name, weight, {dtype});
  require_depth("the input", depth);
  const Weight read = accept_plain && weight.rank() == 2 ? Weight{static_cast<const int8_t*>(weight.input_data()),
                                                                  Layout::Plain,
                                                                  weight.sizes()[1],
                                                                  weight.sizes()[0],
                                                                  weight.strides()[1],
                                                                  weight.strides()[0],
                                                                  get_format(weight)}
                                                         : read_packed(call, name, weight, depth);
  QLX_REQUIRE(read.depth == depth, name, " has K = ", read.depth, "; accepted: ", depth,
              ", the last dimension of the input");
  return read;
}

Tensor qlinear_prepack(Call& call, const Tensor& weight, const std::optional<Dims>&) {
  const DType dtype = call.require("weight", weight, kPrepackTypes);
  const Sizes sizes = weight.sizes(), strides = weight.strides();
  QLX_REQUIRE(sizes.size() == 2, "weight has shape ", ShapeFormatter{sizes}, "; accepted: [N, K]");
  require_depth("weight", sizes[1]);
  Tensor packed = call.empty(get_packed_shape(call.layout, sizes[0], sizes[1]), dtype);
  if (call.backend && sizes[0] > 0) {
    const Weight plain{static_cast<const int8_t*>(weight.input_data()),
                       Layout::Plain,
                       sizes[0],
                       sizes[1],
                       strides[0],
                       strides[1],
                       get_format(weight)};
    call.backend->pack(plain, static_cast<int8_t*>(packed.output_data()), packed.numel());
  }
  return packed;
}

Tensor unpack(Call& call, const Tensor& packed) {
  call.require_device("packed", packed);
  return unpack_rows(call, packed, 0, packed.rank() > 0 ? packed.sizes()[0] : 0);
}

Tensor unpack_rows(Call& call, const Tensor& packed, int64_t first_row, int64_t row_count) {
  const DType dtype = call.require("packed", packed, kPrepackTypes);
  Weight weight = read_packed(call, "packed", packed, 0);
  QLX_REQUIRE(
      first_row >= 0 && first_row % kPanelWidth == 0 && row_count >= 0 && row_count <= weight.channel_count - first_row,
      "first_row is ", first_row, " and row_count is ", row_count, "; accepted: a range within the ",
      weight.channel_count, " rows of the weight that starts on a multiple of ", kPanelWidth);
  if (weight.data)
    weight.data +=
        first_row * (weight.layout == Layout::Panels ? get_padded_depth(weight.depth) : weight.channel_stride);
  weight.channel_count = row_count;
  Tensor rows = call.empty(Dims{weight.channel_count, weight.depth}, dtype);
  if (call.backend && rows.numel() > 0) call.backend->unpack(weight, static_cast<int8_t*>(rows.output_data()));
  return rows;
}

}  // namespace qlx::ops
