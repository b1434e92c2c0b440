#include "torch/elementwise_builder.h"

#include <algorithm>

namespace qlx::ops {

void ElementwiseBuilder::add(View& view, const Tensor& tensor, Sizes strides) {
  view.data = tensor.input_data();
  view.dtype = tensor.dtype();
  operands_[operand_count_++] = {&view, strides};
}

void ElementwiseBuilder::set(Parameter& parameter, const char* name, const Tensor& tensor,
                             std::optional<double> host_value, Broadcasting broadcasting) {
  const auto rank = static_cast<int64_t>(sizes_.size());
  const int64_t axis = broadcasting.axis.value_or(0);
  QLX_REQUIRE(!broadcasting.axis || (axis >= -rank && axis < rank), "axis is ", axis, "; accepted for shape ",
              ShapeFormatter{sizes_}, ": ", -rank, " to ", rank - 1);
  if (host_value) return void(parameter.number = *host_value);

  const Sizes sizes = tensor.sizes();
  Dims& strides = strides_.emplace_front(rank, 0);
  if (tensor.numel() != 1 && broadcasting.axis) {
    const int64_t dim = (axis + rank) % rank, count = sizes_[dim];
    const bool is_vector = tensor.numel() == count && std::ranges::count(sizes, 1) + 1 == std::ssize(sizes);
    QLX_REQUIRE(is_vector, name, " has shape ", ShapeFormatter{sizes}, "; accepted: one value, or [", count,
                "] for axis ", axis);
    strides[dim] = *find_flat_stride(sizes, tensor.strides());
  } else if (tensor.numel() != 1) {
    QLX_REQUIRE(broadcasting.broadcasts, name, " has shape ", ShapeFormatter{sizes}, "; accepted: one value");
    const std::optional<Dims> broadcast = broadcast_strides(sizes, tensor.strides(), sizes_);
    QLX_REQUIRE(broadcast, name, " has shape ", ShapeFormatter{sizes},
                "; accepted without an axis: one that broadcasts to ", ShapeFormatter{sizes_});
    strides = *broadcast;
  }
  add(parameter.view, tensor, strides);
}

void ElementwiseBuilder::run(const Tensor& out, std::optional<IntegerRange> range) {
  problem.dst.data = out.output_data();
  problem.dst.dtype = out.dtype();
  problem.range = range.value_or(get_integer_range(problem.dst.dtype));
  operands_[0] = {&problem.dst, out.strides()};
  problem.shape = merge_dimensions(sizes_, {operands_, operand_count_}, true);
  call_.run(problem, count_ > 0);
}

}  // namespace qlx::ops
