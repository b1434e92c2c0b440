// The ElementwiseProblems for which oneDNN's reorder gives exactly the specified result.
#pragma once

#include <array>
#include <optional>

#include "core/problems.h"
#include "sycl/primitive.h"

namespace qlx::xpu {

struct ReorderDescription {
  static constexpr int kMaxRank = 6;
  int32_t rank;
  std::array<int64_t, kMaxRank> sizes, src_strides, dst_strides;
  DType src_dtype, dst_dtype;
  auto operator<=>(const ReorderDescription&) const = default;
};

std::optional<ReorderDescription> describe_reorder(const ElementwiseProblem&);

// Null if oneDNN has no implementation. Its pointers are {src, dst}.
std::shared_ptr<Primitive> make_reorder(const dnnl::engine&, const ReorderDescription&);

}  // namespace qlx::xpu
