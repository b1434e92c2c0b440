#include "torch/permutation_op.h"

#include <algorithm>

namespace qlx::ops {

Tensor batch_permutation(Call& call, const Tensor& x, const Tensor& indices) {
  call.require_device("x", x);
  const DType index_type = call.require("indices", indices, {DType::I32, DType::I64});
  const Sizes sizes = x.sizes();
  QLX_REQUIRE(!sizes.empty(), "x has shape []; accepted: at least one dimension");
  QLX_REQUIRE(std::ranges::equal(indices.sizes(), sizes.first(1)), "indices has shape ",
              ShapeFormatter{indices.sizes()}, "; accepted: [", sizes[0], "], as long as x");
  const int64_t element_bytes = aoti_torch_dtype_element_size(x.type().code),
                row_elements = multiply_sizes(sizes.subspan(1));
  const bool has_contiguous_rows = row_elements <= 1 || find_flat_stride(sizes.subspan(1), x.strides().subspan(1)) == 1;
  const Tensor& source = has_contiguous_rows ? x : call.contiguous(x);
  Tensor out = Tensor::empty(sizes, x.type(), call.device);
  call.run(PermutationProblem{static_cast<const char*>(source.input_data()),
                              static_cast<char*>(out.output_data()),
                              sizes[0],
                              row_elements * element_bytes,
                              source.strides()[0] * element_bytes,
                              {indices.input_data(), index_type == DType::I64, indices.strides()[0]}},
           sizes[0] > 0);
  return out;
}

}  // namespace qlx::ops
