#include "sycl/reorder.h"

#include <algorithm>

namespace qlx::xpu {

using dnnl::memory;

// Changes of layout and of float format. Scaling and rounding to integers use the SYCL
// kernel: oneDNN maps NaN to another integer, and its int32 passes through float32.
std::optional<ReorderDescription> describe_reorder(const ElementwiseProblem& p) {
  const auto is_wide_float = [](DType dtype) {
    return dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16;
  };
  const bool has_supported_types =
      is_byte_integer(p.dst.dtype)
          ? is_copy(p) && p.round_last
          : is_wide_float(p.dst.dtype) && (is_wide_float(p.src.dtype) || is_byte_integer(p.src.dtype));
  const bool may_flush_subnormals = p.src.dtype == DType::F32 && p.dst.dtype == DType::BF16;
  if (!has_supported_types || may_flush_subnormals || has_function(p) || has_parameters(p) || p.stochastic ||
      p.shape.rank > ReorderDescription::kMaxRank)
    return std::nullopt;
  if (!is_aligned(p.src.data) || !is_aligned(p.dst.data) ||
      may_overlap_itself(p.shape.rank, p.shape.sizes, p.src.strides))
    return std::nullopt;
  ReorderDescription d{p.shape.rank, {}, {}, {}, p.src.dtype, p.dst.dtype};
  std::copy_n(p.shape.sizes, d.rank, d.sizes.begin());
  std::copy_n(p.src.strides, d.rank, d.src_strides.begin());
  std::copy_n(p.dst.strides, d.rank, d.dst_strides.begin());
  return d;
}

std::shared_ptr<Primitive> make_reorder(const dnnl::engine& engine, const ReorderDescription& d) {
  const auto to_dims = [&](const auto& all) { return memory::dims(all.begin(), all.begin() + d.rank); };
  const memory::desc src(to_dims(d.sizes), to_onednn_type(d.src_dtype), to_dims(d.src_strides));
  const memory::desc dst(to_dims(d.sizes), to_onednn_type(d.dst_dtype), to_dims(d.dst_strides));
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::reorder::primitive_desc description(engine, src, engine, dst, attributes, /*allow_empty=*/true);
  if (!description) return nullptr;
  return std::make_shared<Primitive>(description,
                                     std::vector<ArgumentDescription>{{DNNL_ARG_FROM, 0, src}, {DNNL_ARG_TO, 1, dst}});
}

}  // namespace qlx::xpu
