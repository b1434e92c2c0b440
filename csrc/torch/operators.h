// The table of operators that every back end serves.
#pragma once

#include <torch/csrc/stable/library.h>

#include "torch/elementwise_ops.h"
#include "torch/linear_ops.h"
#include "torch/microscaling_ops.h"
#include "torch/onednn_ops.h"
#include "torch/packing_ops.h"
#include "torch/permutation_op.h"
#include "torch/prepack_ops.h"
#include "torch/weight_ops.h"

// X(name, function, schema). A scale or zero point is either a tensor or its `_number`. The
// arguments that hot callers give come first, since each one passed from Python costs time.
// clang-format off
#define QLX_OPERATORS(X) \
  X("qlinear_prepack", qlinear_prepack, "(Tensor weight, int[]? x_shape) -> Tensor") \
  X("unpack", unpack, "(Tensor packed) -> Tensor") \
  X("_unpack_rows", unpack_rows, "(Tensor packed, int first_row, int row_count) -> Tensor") \
  X("quantize_rows", quantize_rows, "(Tensor x, bool rotate=False) -> (Tensor, Tensor)") \
  X("linear", linear, \
    "(Tensor x, Tensor packed, Tensor? w_scale, Tensor? bias=None, bool rotate=False, Tensor? other=None, " \
    "str? post_op=None, float? alpha=None, float? beta=None, ScalarType? out_dtype=None, " \
    "float? x_scale_number=None, int? x_zero_point_number=None, float out_scale=1., int out_zero_point=0, " \
    "float other_scale=1., int other_zero_point=0, Tensor? x_scale=None, Tensor? x_zero_point=None, " \
    "Tensor? w_zero_point=None, float? w_scale_number=None, int? w_zero_point_number=None, " \
    "ScalarType? x_dtype=None) -> Tensor") \
  X("fused_linear", fused_linear, \
    "(Tensor x, Tensor[] packed, Tensor[] w_scale, Tensor?[] bias, bool rotate=False, str? post_op=None, " \
    "float? alpha=None, float? beta=None, bool gated=False, str? norm=None, Tensor? norm_weight=None, " \
    "Tensor? norm_bias=None, float epsilon=0., bool keep_norm=False, float? x_scale=None, " \
    "int? x_zero_point=None, ScalarType? x_dtype=None) -> Tensor[]") \
  X("pack_weight", pack_weight, \
    "(Tensor values, Tensor scales, Tensor? zero_points, int format, int in_features) -> Tensor") \
  X("unpack_weight", unpack_weight, \
    "(Tensor packed, int format, int out_features, int in_features, int first_row, int row_count) " \
    "-> (Tensor, Tensor, Tensor)") \
  X("weight_linear", weight_linear, \
    "(Tensor x, Tensor packed, int format, int out_features, int in_features, int input_flags, Tensor? bias=None, " \
    "Tensor? row_sums=None, Tensor? input_factors=None, ScalarType? out_dtype=None, Tensor? other=None, " \
    "str? post_op=None, float? alpha=None, float? beta=None, Tensor? input_scale=None, " \
    "Tensor? input_zero_point=None) -> Tensor") \
  X("fused_weight_linear", fused_weight_linear, \
    "(Tensor x, Tensor[] packed, int[] format, int[] out_features, int in_features, int input_flags, " \
    "Tensor?[] bias, Tensor?[] row_sums, Tensor?[] input_factors, str? post_op=None, float? alpha=None, " \
    "float? beta=None, bool gated=False, str? norm=None, Tensor? norm_weight=None, Tensor? norm_bias=None, " \
    "float epsilon=0., bool keep_norm=False) -> Tensor[]") \
  X("expert_linear", expert_linear, \
    "(Tensor x, Tensor expert_indices, Tensor packed, int format, int out_features, int in_features, " \
    "int input_flags, Tensor? bias=None, Tensor? row_sums=None, Tensor? input_factors=None) -> Tensor") \
  X("embedding", embedding, \
    "(Tensor indices, Tensor packed, int format, int out_features, int in_features, int input_flags, " \
    "ScalarType dtype, Tensor? row_sums=None, Tensor? input_factors=None) -> Tensor") \
  X("_pointwise", pointwise, \
    "(Tensor qx, Tensor qw, Tensor w_scale, Tensor? w_zero_point, Tensor? bias, Tensor? x_scale, " \
    "float? x_scale_number, Tensor? x_zero_point, int? x_zero_point_number, float output_scale, " \
    "int output_zero_point, ScalarType? output_dtype, int post_op, float alpha, float beta, Tensor? other, " \
    "float other_scale, int other_zp, float binary_alpha, bool is_sum) -> Tensor") \
  X("quantize", quantize, \
    "(Tensor x, ScalarType dtype, float? scale_number, int? zero_point_number, Tensor? scale=None, " \
    "Tensor? zero_point=None, int? axis=None, int? quant_min=None, int? quant_max=None) -> Tensor") \
  X("dequantize", dequantize, \
    "(Tensor q, ScalarType dtype, float? scale_number, int? zero_point_number, Tensor? scale=None, " \
    "Tensor? zero_point=None, int? axis=None) -> Tensor") \
  X("reorder", reorder, \
    "(Tensor src, Tensor(a!) out, float? src_scale_number=None, int? src_zero_point_number=None, " \
    "float? dst_scale_number=None, int? dst_zero_point_number=None, float sum_scale=0., Tensor? src_scale=None, " \
    "Tensor? src_zero_point=None, Tensor? dst_scale=None, Tensor? dst_zero_point=None, int? axis=None) -> ()") \
  X("eltwise", eltwise, QLX_ELTWISE_SCHEMA) \
  X("eltwise_no_grad", eltwise, QLX_ELTWISE_SCHEMA) \
  X("eltwise_backward", eltwise_backward, \
    "(Tensor gradient, Tensor saved, str name, float? alpha, float? beta, float scale) -> Tensor") \
  X("quantized_eltwise", quantized_eltwise, \
    "(Tensor x, str name, float? alpha, float? beta, float scale, float? x_scale_number, " \
    "int? x_zero_point_number, float? out_scale_number, int? out_zero_point_number, Tensor? x_scale=None, " \
    "Tensor? x_zero_point=None, Tensor? out_scale=None, Tensor? out_zero_point=None) -> Tensor") \
  X("stochastic_round", stochastic_round, "(Tensor x, ScalarType dtype, int seed) -> Tensor") \
  X("batch_permutation", batch_permutation, "(Tensor x, Tensor indices) -> Tensor") \
  X("mx_quantize", mx_quantize, "(Tensor x, ScalarType dtype) -> (Tensor, Tensor)") \
  X("mx_dequantize", mx_dequantize, "(Tensor values, Tensor scales, ScalarType dtype) -> Tensor")

#define QLX_ELTWISE_SCHEMA "(Tensor x, str name, float? alpha=None, float? beta=None, float scale=1.) -> Tensor"
// clang-format on

namespace qlx::ops {

using Library = torch::stable::detail::StableLibrary;

// An undefined first argument is reported by the checks.
inline Device get_call_device(const Tensor& first) {
  return first.is_defined() ? first.device() : Device{aoti_torch_device_type_cpu(), -1};
}

// `Scope` sets up a back end for the device of an operator's first argument, and gives its Call.
template <class Scope, auto Function>
void boxed_on(StableIValue* stack, uint64_t, uint64_t) {
  [&]<class Result, class... Args>(Result (*)(Call&, Args...)) {
    const auto arguments = unbox_arguments<Args...>(stack);
    Scope scope(get_call_device(std::get<0>(arguments)));
    box_result(stack, [&] {
      return std::apply([&](const auto&... each) { return Function(scope.call, each...); }, arguments);
    });
  }(Function);
}

template <class Scope>
void register_operators(Library& library) {
#define QLX_REGISTER(name, function, schema) library.impl(name, boxed_on<Scope, function>);
  QLX_OPERATORS(QLX_REGISTER)
#undef QLX_REGISTER
}

template <class Scope>
void register_backend(Library& library) {
  register_operators<Scope>(library);
  library.impl("qlinear_pointwise", boxed_on<Scope, ScalarOneDnnOperator::unary<Call&>>);
  library.impl("qlinear_pointwise.tensor", boxed_on<Scope, TensorOneDnnOperator::unary<Call&>>);
}

}  // namespace qlx::ops
