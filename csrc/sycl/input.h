// The input of a matmul: which encoding a device multiplies a weight format with, and the prologue that produces it.
#pragma once

#include "sycl/backend.h"

namespace qlx::xpu {

inline std::span<const Layer> get_layers(const LinearProblem& problem) {
  return {problem.layers, problem.layers + problem.layer_count};
}

struct InputEncoding {
  DType dtype;
  int32_t block_size;    // of the int8 values that share a scale, or 0 for a whole row
  int64_t padded_depth;  // whole groups of the weight, and at least 1
  bool uses_onednn;
  bool is_in_place = false;  // the input is used as it is
  bool operator==(const InputEncoding&) const = default;
};

InputEncoding select_input_encoding(DeviceState& device, const LinearProblem& problem, const WeightFormat& format);

struct MatmulInput {
  InputEncoding encoding;
  Matrix values;
  StridedOperand scale, zero_point;
  RowTerms terms;
};

MatmulInput prepare_input(XpuBackend& backend, const LinearProblem& problem, const InputEncoding& encoding);

}  // namespace qlx::xpu
