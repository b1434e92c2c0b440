// An ElementwiseProblem as a oneDNN reorder or as one SYCL kernel.
#include "sycl/backend.h"

namespace qlx::xpu {
namespace {

template <int Rank>
ElementwiseArguments<Rank> make_elementwise_arguments(const ElementwiseProblem& p) {
  const int padding = Rank - p.shape.rank;
  const auto convert = [&](const View& view, double number = 0) {
    ElementwiseOperand<Rank> operand{view.data, view.dtype, static_cast<float>(number), {}};
    if (view.data) std::copy_n(view.strides, p.shape.rank, operand.strides + padding);
    return operand;
  };
  ElementwiseArguments<Rank> arguments{.src = convert(p.src),
                                       .dst = convert(p.dst),
                                       .gradient = convert(p.gradient),
                                       .src_scale = convert(p.src_scale.view, p.src_scale.number),
                                       .src_zero_point = convert(p.src_zero_point.view, p.src_zero_point.number),
                                       .dst_zero_point = convert(p.dst_zero_point.view, p.dst_zero_point.number),
                                       .dst_scale = convert(p.dst_scale.view, 1 / p.dst_scale.number),
                                       .sum_scale = p.sum_scale,
                                       .function_scale = p.function_scale,
                                       .function = p.function,
                                       .range = p.range,
                                       .seed = p.seed,
                                       .is_copy = is_copy(p),
                                       .round_last = p.round_last,
                                       .stochastic = p.stochastic};
  std::copy_n(p.shape.sizes, p.shape.rank, std::fill_n(arguments.sizes, padding, 1));
  return arguments;
}

template <int Rank>
void launch_elementwise(XpuBackend& backend, KernelId id, const ElementwiseArguments<Rank>& arguments) {
  sycl::range<3> range(1, arguments.sizes[Rank - 2], ceil_div(arguments.sizes[Rank - 1], kElementwiseChunkSize<Rank>));
  for (int d = 0; d < Rank - 2; ++d) range[0] *= arguments.sizes[d];
  const sycl::range<2> work_group = get_work_group(range[1], range[2]);
  if (range.size() > 0) backend.launch(id, arguments, range, sycl::range<3>(1, work_group[0], work_group[1]));
}

}  // namespace

void XpuBackend::run(const ElementwiseProblem& p) {
  // A reorder is compiled for each shape, so it is used only where the SYCL kernel's accesses would not be coalesced.
  const int last = p.shape.rank - 1;
  const bool transposes = p.src.strides[last] > 1 || p.dst.strides[last] > 1;
  if (const std::optional<ReorderDescription> description = transposes ? describe_reorder(p) : std::nullopt) {
    if (const auto reorder = get_device_state().get_reorder(*description); reorder && reorder->is_tuned)
      return execute(*reorder, std::array<const void*, 2>{p.src.data, p.dst.data});
  }
  if (p.shape.rank > kLowRank)
    return launch_elementwise(*this, KernelId::high_rank_elementwise, make_elementwise_arguments<kMaxRank>(p));
  const KernelId id = is_copy(p)        ? KernelId::copy
                      : p.gradient.data ? KernelId::apply_derivative
                      : has_function(p) ? KernelId::apply_function
                                        : KernelId::convert;
  launch_elementwise(*this, id, make_elementwise_arguments<kLowRank>(p));
}

void XpuBackend::copy(DType dtype, std::array<int64_t, kLowRank> sizes, StridedArray src, StridedArray dst,
                      uint32_t xor_mask) {
  ElementwiseArguments<kLowRank> arguments{
      .src = {const_cast<void*>(src.data), dtype}, .dst = {const_cast<void*>(dst.data), dtype}, .xor_mask = xor_mask};
  std::ranges::copy(sizes, arguments.sizes);
  std::ranges::copy(src.strides, arguments.src.strides);
  std::ranges::copy(dst.strides, arguments.dst.strides);
  launch_elementwise(*this, KernelId::copy, arguments);
}

}  // namespace qlx::xpu
