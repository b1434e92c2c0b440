#include "torch/microscaling_ops.h"

#include <algorithm>

#include "core/microscaling.h"
#include "torch/linear_problem.h"

namespace qlx::ops {
namespace {

constexpr DTypes kMxTypes{DType::E4M3, DType::E5M2, DType::E2M1x2};

int64_t get_block_bytes(DType narrow) { return narrow == DType::E2M1x2 ? kMxBlock / 2 : kMxBlock; }

int64_t count_blocks_per_row(const char* name, const Tensor& tensor, int64_t block) {
  const Sizes sizes = tensor.sizes();
  QLX_REQUIRE(!sizes.empty() && sizes.back() % block == 0, name, " has shape ", ShapeFormatter{sizes},
              "; accepted: a last dimension that is a multiple of ", block);
  return sizes.back() / block;
}

}  // namespace

std::tuple<Tensor, Tensor> mx_quantize(Call& call, const Tensor& x, ScalarType dtype) {
  const DType wide = call.require("x", x, kFloats), narrow = require_dtype("the result", dtype, kMxTypes);
  const int64_t blocks = count_blocks_per_row("x", x, kMxBlock);
  Tensor values = call.empty(get_output_shape(x, blocks * get_block_bytes(narrow)), narrow),
         scales = call.empty(get_output_shape(x, blocks), DType::E8M0);
  call.run(
      MicroscalingProblem{true, scales.numel(), call.contiguous(x).input_data(), wide, narrow,
                          static_cast<uint8_t*>(values.output_data()), static_cast<uint8_t*>(scales.output_data())},
      x.numel() > 0);
  return {std::move(values), std::move(scales)};
}

Tensor mx_dequantize(Call& call, const Tensor& values, const Tensor& scales, ScalarType dtype) {
  const DType narrow = call.require("values", values, kMxTypes), wide = require_dtype("the result", dtype, kFloats);
  call.require("scales", scales, {DType::E8M0});
  const Dims expected = get_output_shape(values, count_blocks_per_row("values", values, get_block_bytes(narrow)));
  QLX_REQUIRE(std::ranges::equal(scales.sizes(), expected), "scales has shape ", ShapeFormatter{scales.sizes()},
              "; accepted: ", ShapeFormatter{expected}, ", one for each block of 32");
  Tensor out = call.empty(get_output_shape(values, expected.back() * kMxBlock), wide);
  call.run(MicroscalingProblem{false, scales.numel(), out.output_data(), wide, narrow,
                               static_cast<uint8_t*>(call.contiguous(values).input_data()),
                               static_cast<uint8_t*>(call.contiguous(scales).input_data())},
           out.numel() > 0);
  return out;
}

}  // namespace qlx::ops
