#include "torch/strides.h"

#include <algorithm>

namespace qlx::ops {

int64_t multiply_sizes(Sizes sizes) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  int64_t count = 1;
  for (int64_t size : sizes)
    QLX_REQUIRE(!__builtin_mul_overflow(count, size, &count), "the shape ", ShapeFormatter{sizes},
                " overflows 64 bits");
  return count;
}

std::optional<int64_t> find_flat_stride(Sizes sizes, Sizes strides) {
  int64_t stride = 0, inner_count = 1;
  for (size_t d = sizes.size(); d-- > 0 && inner_count != 0; inner_count *= sizes[d]) {
    if (sizes[d] <= 1) continue;
    if (inner_count == 1) stride = strides[d];
    if (strides[d] != stride * inner_count)
      return multiply_sizes(sizes) == 0 ? std::optional<int64_t>(0) : std::nullopt;
  }
  return stride;
}

std::optional<Dims> broadcast_strides(Sizes sizes, Sizes strides, Sizes target) {
  if (sizes.size() > target.size()) return std::nullopt;
  Dims result(target.size(), 0);
  for (size_t d = 0, t = target.size() - sizes.size(); d < sizes.size(); ++d, ++t) {
    if (sizes[d] != 1 && sizes[d] != target[t]) return std::nullopt;
    if (sizes[d] != 1) result[t] = strides[d];
  }
  return result;
}

Shape merge_dimensions(Sizes sizes, std::span<const Strided> operands, bool sort_by_first) {
  // Only a tensor without elements can have more dimensions above size 1 than int64 has bits.
  size_t order[64], count = 0;
  for (size_t d = 0, has_elements = multiply_sizes(sizes) != 0; d < sizes.size() && has_elements; ++d) {
    if (sizes[d] > 1) order[count++] = d;
  }
  if (sort_by_first)
    std::sort(order, order + count,
              [&](size_t a, size_t b) { return operands[0].strides[a] > operands[0].strides[b]; });

  Shape shape;
  for (size_t d : std::span(order, count)) {
    const auto is_mergeable = [&](const Strided& o) {
      return o.view->strides[shape.rank - 1] == o.strides[d] * sizes[d];
    };
    if (shape.rank == 0 || !std::ranges::all_of(operands, is_mergeable)) {
      QLX_REQUIRE(shape.rank < kMaxRank, "the layouts of shape ", ShapeFormatter{sizes}, " leave more than ", kMaxRank,
                  " dimensions that cannot be merged; make the tensors contiguous");
      shape.sizes[shape.rank++] = 1;
    }
    shape.sizes[shape.rank - 1] *= sizes[d];
    for (const Strided& o : operands) o.view->strides[shape.rank - 1] = o.strides[d];
  }
  if (shape.rank == 0) {
    shape.sizes[shape.rank++] = 1;
    for (const Strided& o : operands) o.view->strides[0] = 1;
  }
  return shape;
}

}  // namespace qlx::ops
