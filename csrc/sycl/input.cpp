#include "sycl/input.h"

#include <algorithm>

namespace qlx::xpu {
namespace {

// Of the 64 KiB of local memory that every Intel GPU gives a work-group, the reductions need a part.
constexpr int64_t kMaxLocalFloatCount = 15 * 1024;

void launch_prologue(XpuBackend& backend, PrologueArguments arguments) {
  const int64_t row_count = arguments.input.row_count, depth = maximum<int64_t>(arguments.padded_depth, 1);
  const int64_t buffer_size = get_row_buffer_size(depth);
  if (buffer_size <= kMaxLocalFloatCount)
    return backend.launch_per_row(KernelId::prologue, arguments, row_count, depth, buffer_size);
  arguments.row_buffers = static_cast<float*>(backend.allocate(row_count * buffer_size * sizeof(float)));
  backend.launch_per_row(KernelId::long_row_prologue, arguments, row_count, depth);
}

// A post-op such as clip may turn NaN into a number, so a row's NaN is added again after it.
bool needs_nan_mask(const LinearProblem& problem) {
  return std::ranges::any_of(get_layers(problem), [](const Layer& layer) {
    return layer.post_op.kind != FunctionKind::None && is_fusable(layer.post_op.kind);
  });
}

bool is_readable(const Activations& in, int64_t padded_depth) {
  return in.depth == padded_depth && is_aligned(in.x.data) && (in.row_count == 1 || in.x.row_stride >= in.depth);
}

// Whether oneDNN can multiply the float input as it is.
bool can_skip_prologue(const LinearProblem& problem, const WeightFormat& format, int64_t padded_depth) {
  const Activations& in = problem.input;
  // Per-channel scales are applied to the sums, which could overflow unless the input's range is bounded.
  const bool may_overflow = in.x.dtype != DType::F16 && format.group_size == 0;
  return is_readable(in, padded_depth) && in.norm.kind == NormKind::None && !in.factors && !in.remove_mean &&
         !in.rotate && !may_overflow && !needs_nan_mask(problem);
}

}  // namespace

InputEncoding select_input_encoding(DeviceState& device, const LinearProblem& problem, const WeightFormat& format) {
  const Activations& in = problem.input;
  const int64_t depth = round_up_to_groups(format, maximum<int64_t>(in.depth, 1));
  // oneDNN would need the expert indices on the host, and it has no additive offsets. An empty depth has no groups.
  const bool uses_onednn = !problem.experts.indices.data && format.zero_point_type != ZeroPointType::Offset &&
                           (in.depth > 0 || format.group_size == 0);
  if (is_per_channel_int8(format) && !in.weight_only)
    return {in.quantized, 0, depth, uses_onednn, is_byte_integer(in.x.dtype) && is_readable(in, depth)};

  const auto is_tuned = [&](DType dtype, int32_t block_size = 0) {
    return uses_onednn && device.has_tuned_matmul(MatmulTypes::from_format(dtype, block_size, format));
  };
  if (!in.weight_only && is_tuned(DType::I8, in.block_size)) return {DType::I8, in.block_size, depth, true};
  if (can_skip_prologue(problem, format, depth) && is_tuned(in.x.dtype)) return {in.x.dtype, 0, depth, true, true};
  // The prologue's values can exceed the range of float16.
  for (const DType dtype : {in.x.dtype == DType::F32 ? DType::F32 : DType::BF16, DType::F32, DType::BF16}) {
    if (is_tuned(dtype)) return {dtype, 0, depth, true};
  }
  return {DType::F32, 0, depth, false};
}

MatmulInput prepare_input(XpuBackend& backend, const LinearProblem& problem, const InputEncoding& encoding) {
  const Activations& in = problem.input;
  if (encoding.is_in_place)
    return {encoding, {in.x.data, in.x.dtype, maximum(in.x.row_stride, in.depth)}, in.scale, in.zero_point};

  const int64_t element_bytes = get_element_bytes(encoding.dtype);
  const int64_t row_bytes = get_padded_row_stride(encoding.padded_depth * element_bytes);
  const int64_t term_count = round_up(in.row_count, kAlignment / sizeof(float));
  const int64_t block_count = encoding.block_size ? in.row_count * encoding.padded_depth / encoding.block_size : 0;
  auto* memory =
      static_cast<char*>(backend.allocate(in.row_count * row_bytes + (3 * term_count + block_count) * sizeof(float)));
  const Matrix values{memory, encoding.dtype, row_bytes / element_bytes};
  if (is_byte_integer(in.x.dtype)) {
    if (in.depth == 0) {
      backend.clear(memory, in.row_count * row_bytes);
      return {encoding, values};
    }
    backend.copy(in.x.dtype, {1, in.row_count, in.depth}, {in.x.data, {0, in.x.row_stride, 1}},
                 {memory, {0, row_bytes, 1}});
    return {encoding, values, in.scale, in.zero_point};
  }
  auto* floats = reinterpret_cast<float*>(memory + in.row_count * row_bytes);
  float* block_scales = block_count ? floats + 3 * term_count : nullptr;
  const RowTerms terms{is_byte_integer(encoding.dtype) && !block_scales ? floats : nullptr, floats + term_count,
                       encoding.uses_onednn && needs_nan_mask(problem) ? floats + 2 * term_count : nullptr};
  launch_prologue(backend, {in, values, encoding.padded_depth, terms, block_scales});
  return {encoding, values, {block_scales ? block_scales : terms.scales, DType::F32, 1}, in.zero_point, terms};
}

void XpuBackend::run(const RowQuantizationProblem& p) {
  launch_prologue(*this, {p.input, p.out, p.input.depth, {p.scales}});
}

}  // namespace qlx::xpu
