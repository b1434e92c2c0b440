// The operators compatible with torch.ops.onednn.qlinear_pointwise. Each form rewrites its arguments for
// `_pointwise`, which is functional and takes plain scalars, so that it traces and exports.
#pragma once

#include "core/function_names.h"
#include "torch/linear_problem.h"

namespace qlx::ops {

// The post-op is passed as its number: a string passed back into torch 2.13's dispatcher would leak.
inline Tensor pointwise(Call& call, const Tensor& qx, const Tensor& qw, const Tensor& w_scale,
                        const OptionalTensor& w_zero_point, const OptionalTensor& bias, const OptionalTensor& x_scale,
                        std::optional<double> x_scale_number, const OptionalTensor& x_zero_point,
                        std::optional<int64_t> x_zero_point_number, double output_scale, int64_t output_zero_point,
                        std::optional<ScalarType> output_dtype, int64_t post_op, double alpha, double beta,
                        const OptionalTensor& other, double other_scale, int64_t other_zp, double binary_alpha,
                        bool is_sum) {
  const DType dtype = call.require("qx", qx, {DType::I8, DType::U8, DType::E4M3});
  const Function function = parse_function("post_op", get_function_name(to_function_kind(post_op)), alpha, beta);
  return (dtype == DType::E4M3 ? run_fp8_linear : run_linear)(
      call, {"qx", qx, {"x_scale", x_scale, x_scale_number}, {"x_zero_point", x_zero_point, x_zero_point_number}},
      {"qw", qw, {"w_scale", w_scale, {}}, bias, {"w_zero_point", w_zero_point, {}}, true},
      {other, other_scale, binary_alpha, {"other_zp", kNoTensor, other_zp}, is_sum}, function,
      {"output_dtype",
       output_dtype,
       {"output_scale", kNoTensor, output_scale},
       {"output_zero_point", kNoTensor, output_zero_point}});
}

// XScale and XZeroPoint are numbers, or tensors for the `.tensor` forms.
template <class XScale, class XZeroPoint>
class OneDnnOperator {
 public:
  using Numbers = std::vector<std::optional<double>>;

  // With a Call the unary form runs at once, which saves a second dispatch.
  template <class... MaybeCall>
  static Tensor unary(MaybeCall... call, const Tensor& qx, const XScale& x_scale, const XZeroPoint& x_zero_point,
                      const Tensor& qw, const Tensor& w_scale, const OptionalTensor& w_zero_point,
                      const OptionalTensor& bias, double output_scale, int64_t output_zero_point,
                      std::optional<ScalarType> output_dtype, const std::string& post_op_name,
                      const Numbers& post_op_args, const std::string& post_op_algorithm) {
    const Function f = parse_post_op("post_op_name", post_op_name, post_op_args, post_op_algorithm);
    return forward(call..., qx, qw, w_scale, w_zero_point, bias, to_tensor(x_scale), to_number<double>(x_scale),
                   to_tensor(x_zero_point), to_number<int64_t>(x_zero_point), output_scale, output_zero_point,
                   output_dtype, static_cast<int64_t>(f.kind), double{f.alpha}, double{f.beta}, kNoTensor, 1.0,
                   int64_t{0}, 1.0, false);
  }

  // `sum` ends in an ordinary copy_, so autograd and the compilers see the write, and overlap is harmless.
  static Tensor binary(const Tensor& qx, const XScale& x_scale, const XZeroPoint& x_zero_point, const Tensor& qw,
                       const Tensor& w_scale, const OptionalTensor& w_zero_point, const OptionalTensor& other,
                       const OptionalTensor& bias, double output_scale, int64_t output_zero_point,
                       std::optional<ScalarType> output_dtype, double other_scale, int64_t other_zp,
                       const std::string& binary_post_op, double binary_alpha, const std::string& unary_post_op,
                       const Numbers& unary_post_op_args, const std::string& unary_post_op_algorithm) {
    const bool is_sum = binary_post_op == "sum", has_other = is_sum || binary_post_op == "add";
    QLX_REQUIRE(has_other || binary_post_op == "none" || binary_post_op.empty(), "binary_post_op is '", binary_post_op,
                "'; accepted: none, add, sum");
    QLX_REQUIRE(has_other == bool(other), "other is ", other ? "a tensor" : "None", "; accepted with binary_post_op '",
                binary_post_op, "': ", other ? "None" : "a tensor");
    const Function f = parse_post_op("unary_post_op", unary_post_op, unary_post_op_args, unary_post_op_algorithm);
    Tensor result = forward(qx, qw, w_scale, w_zero_point, bias, to_tensor(x_scale), to_number<double>(x_scale),
                            to_tensor(x_zero_point), to_number<int64_t>(x_zero_point), output_scale, output_zero_point,
                            output_dtype, static_cast<int64_t>(f.kind), double{f.alpha}, double{f.beta}, other,
                            other_scale, other_zp, binary_alpha, is_sum);
    if (!is_sum) return result;
    other.copy_from(result);
    return other.share();
  }

 private:
  static Tensor forward(Call& call, const auto&... arguments) { return pointwise(call, arguments...); }
  static Tensor forward(const Tensor& qx, const auto&... arguments) {
    try {
      return dispatch("qlinear_xpu::_pointwise", qx, arguments...);
    } catch (const std::runtime_error& error) {
      // An exception from the Python reference crosses the stable ABI without its message, so repeat its checks.
      if (*error.what() != 0) throw;
      Call check_call(nullptr, Layout::Rows, qx.device());
      pointwise(check_call, qx, arguments...);
      throw;
    }
  }

  static OptionalTensor to_tensor(const Tensor& value) { return OptionalTensor(value.share()); }
  static OptionalTensor to_tensor(double) { return {}; }

  template <class Number>
  static std::optional<Number> to_number(const auto& value) {
    if constexpr (std::is_same_v<XScale, Tensor>) {
      return std::nullopt;
    } else {
      return value;
    }
  }
};

using ScalarOneDnnOperator = OneDnnOperator<double, int64_t>;
using TensorOneDnnOperator = OneDnnOperator<Tensor, Tensor>;

}  // namespace qlx::ops
