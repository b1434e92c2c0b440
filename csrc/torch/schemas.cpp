// Defines the operators, and implements what does not depend on a device.
#include "core/attention_problem.h"
#include "core/microscaling.h"
#include "core/row_quantization.h"
#include "torch/operators.h"
#include "torch/plan_operators.h"

namespace qlx::ops {
namespace {

#define QLX_DEFINE(name, function, schema) \
  library.def(name schema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});

void define_onednn_operators(Library& library, const std::string& unary, const std::string& binary,
                             const std::string& input) {
  const std::string front = "(Tensor qx, " + input + ", Tensor qw, Tensor w_scale, Tensor? w_zero_point, ";
  const std::string output = "Tensor? bias, float output_scale, int output_zero_point, ScalarType? output_dtype, ";
  library.def(
      (unary + front + output + "str post_op_name, float?[] post_op_args, str post_op_algorithm) -> Tensor").c_str(),
      {at::Tag::pt2_compliant_tag});
  library.def((binary + front + "Tensor? other, " + output +
               "float other_scale, int other_zp, str binary_post_op, float binary_alpha, str unary_post_op, "
               "float?[] unary_post_op_args, str unary_post_op_algorithm) -> Tensor")
                  .c_str(),
              {at::Tag::pt2_compliant_tag});
}

// The Python reference calls these first, so that every device rejects the same input with the same message.
struct CheckScope {
  explicit CheckScope(Device device) : call(nullptr, Layout::Rows, device) {}
  Call call;
};

Dims query_packed_shape(const std::string& backend, int64_t channels, int64_t depth) {
  return get_packed_shape(parse_backend_name(backend), channels, depth);
}

int64_t query_packed_depth(int64_t rank, int64_t channels, int64_t row_bytes) {
  return find_packed_depth(static_cast<Layout>(rank), channels, row_bytes);
}

int64_t get_constant(const std::string& name) {
  constexpr std::pair<std::string_view, int64_t> kConstants[] = {
      {"max_in_features", kMaxDepth},
      {"max_in_features_with_zero_points", kMaxDepthWithWeightZeroPoints},
      {"max_head_size", kMaxHeadDepth},
      {"mx_block_size", kMxBlock},
      {"rotation_block_size", kRotationBlock},
      {"rotation_signs", kRotationSigns},
      {"panel_width", kPanelWidth},
  };
  std::string names;
  for (const auto& [known_name, value] : kConstants) {
    if (name == known_name) return value;
    names.append(names.empty() ? "" : ", ").append(known_name);
  }
  fail("name is '", name, "'; accepted: ", names);
}

int64_t get_block_size(int64_t format, bool rotate) {
  return get_activation_block_size(parse_format_code(format).format, rotate);
}

std::string query_function_name(int64_t number) { return std::string(get_function_name(to_function_kind(number))); }

std::tuple<std::string, double, double> resolve_function(const std::string& name, std::optional<double> alpha,
                                                         std::optional<double> beta) {
  const Function f = parse_function("name", name, alpha, beta);
  return {std::string(get_function_name(f.kind)), f.alpha, f.beta};
}

}  // namespace

STABLE_TORCH_LIBRARY(qlinear_xpu, library) {
  QLX_OPERATORS(QLX_DEFINE)
  QLX_DEFINE("_attention", attention,
             "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale) -> Tensor")
  define_onednn_operators(library, "qlinear_pointwise", "qlinear_pointwise.binary", "float x_scale, int x_zero_point");
  define_onednn_operators(library, "qlinear_pointwise.tensor", "qlinear_pointwise.binary_tensor",
                          "Tensor x_scale, Tensor x_zero_point");
}

STABLE_TORCH_LIBRARY(qlinear_xpu_plan, library) { define_plan_operators(library); }

STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu, CompositeImplicitAutograd, library) {
  library.impl("qlinear_pointwise", boxed<ScalarOneDnnOperator::unary<>>);
  library.impl("qlinear_pointwise.tensor", boxed<TensorOneDnnOperator::unary<>>);
  library.impl("qlinear_pointwise.binary", boxed<ScalarOneDnnOperator::binary>);
  library.impl("qlinear_pointwise.binary_tensor", boxed<TensorOneDnnOperator::binary>);
}

STABLE_TORCH_LIBRARY(qlinear_xpu_check, library){
    QLX_OPERATORS(QLX_DEFINE)} STABLE_TORCH_LIBRARY_IMPL(qlinear_xpu_check, CompositeExplicitAutograd, library) {
  register_operators<CheckScope>(library);
}

// Facts that Python reads instead of repeating them.
STABLE_TORCH_LIBRARY_FRAGMENT(qlinear_xpu_info, library) {
  library.def("packed_shape(str backend, int channels, int depth) -> int[]")
      .impl("packed_shape", boxed<query_packed_shape>);
  library.def("packed_depth(int rank, int channels, int row_bytes) -> int")
      .impl("packed_depth", boxed<query_packed_depth>);
  library
      .def(
          "weight_format(str backend, str value_type, int group_size, str zero_point_type, ScalarType scale_dtype) -> "
          "int")
      .impl("weight_format", boxed<make_format_code>);
  library.def("describe_weight_format(int format) -> (str, str, int, str, str)")
      .impl("describe_weight_format", boxed<describe_format_code>);
  library.def("packed_weight_bytes(int format, int out_features, int in_features) -> int")
      .impl("packed_weight_bytes", boxed<get_packed_weight_bytes>);
  library.def("packed_weight_offsets(int format, int out_features, int in_features) -> (int, int, int)")
      .impl("packed_weight_offsets", boxed<get_packed_weight_offsets>);
  library.def("activation_block_size(int format, bool rotate) -> int")
      .impl("activation_block_size", boxed<get_block_size>);
  library.def("get_constant(str name) -> int").impl("get_constant", boxed<get_constant>);
  library.def("function_name(int number) -> str").impl("function_name", boxed<query_function_name>);
  library.def("resolve_function(str name, float? alpha, float? beta) -> (str, float, float)")
      .impl("resolve_function", boxed<resolve_function>);
}

}  // namespace qlx::ops
