// Collects an ElementwiseProblem's operands, checking each against the shape of the source.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

// Where a tensor of scales or zero points may vary.
struct Broadcasting {
  std::optional<int64_t> axis;
  bool broadcasts = false;  // without an axis: as in torch.mul, rather than nowhere
};

class ElementwiseBuilder {
 public:
  ElementwiseBuilder(Call& call, const Tensor& src) : call_(call), sizes_(src.sizes()), count_(src.numel()) {
    add(problem.src, src);
  }

  void add(View& view, const Tensor& tensor) { add(view, tensor, tensor.strides()); }
  void set(Parameter& parameter, const Scale& scale, Broadcasting broadcasting) {
    set(parameter, scale.name, scale.tensor, call_.read_host_value(scale), broadcasting);
  }
  void set(Parameter& parameter, const ZeroPoint& zero_point, DType quantized, Broadcasting broadcasting) {
    set(parameter, zero_point.name, zero_point.tensor, call_.read_host_value(zero_point, quantized), broadcasting);
  }

  // Saturates to the range of `out`, unless the problem has a narrower one.
  void run(const Tensor& out, std::optional<IntegerRange> range = {});

  ElementwiseProblem problem;

 private:
  void add(View& view, const Tensor& tensor, Sizes strides);
  void set(Parameter& parameter, const char* name, const Tensor& tensor, std::optional<double> host_value,
           Broadcasting broadcasting);

  Call& call_;
  const Sizes sizes_;
  const int64_t count_;
  Strided operands_[7];
  size_t operand_count_ = 1;  // the output comes first
  std::forward_list<Dims> strides_;
};

}  // namespace qlx::ops
