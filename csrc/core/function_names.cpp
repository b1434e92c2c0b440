#include "core/function_names.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/error.h"

namespace qlx {
namespace {

struct NamedFunction {
  std::string_view name;
  FunctionKind kind;
  int parameter_count = 0;
  std::optional<float> alpha = {}, beta = {};  // defaults; without one, the parameter is required
  bool has_output_form = false;
};

using enum FunctionKind;
constexpr std::string_view kOutputForm = "_use_dst_for_bwd";
constexpr NamedFunction kFunctions[] = {
    {"none", None},
    {"relu", Relu, 1, 0.f, {}, true},
    {"gelu_erf", GeluErf},
    {"gelu_tanh", GeluTanh},
    {"swish", Swish, 1, 1.f},
    {"elu", Elu, 1, 1.f, {}, true},
    {"linear", Linear, 2, 1.f, 0.f},
    {"soft_relu", SoftRelu, 1, 1.f},
    {"hardsigmoid", HardSigmoid, 2, 1.f / 6, 0.5f},
    {"hardswish", HardSwish, 2, 1.f / 6, 0.5f},
    {"clip", Clip, 2},
    {"clip_v2", ClipV2, 2, {}, {}, true},
    {"exp", Exp, 0, {}, {}, true},
    {"log", Log},
    {"tanh", Tanh, 0, {}, {}, true},
    {"square", Square},
    {"abs", Abs},
    {"sqrt", Sqrt, 0, {}, {}, true},
    {"logistic", Logistic, 0, {}, {}, true},
    {"mish", Mish},
    {"pow", Pow, 2, 1.f, 1.f},
    {"round", Round},
    {"gelu", GeluErf},
    {"leaky_relu", Relu, 1},
    {"hardtanh", ClipV2, 2},
};

std::string list_function_names() {
  std::string names;
  for (const NamedFunction& f : kFunctions) {
    names.append(names.empty() ? "" : ", ").append(f.name);
    if (f.has_output_form) names.append("[").append(kOutputForm).append("]");
  }
  return names;
}

float resolve_parameter(const NamedFunction& f, int position, std::optional<double> argument) {
  const char* label = position == 0 ? "alpha" : "beta";
  if (position >= f.parameter_count) {
    // oneDNN's callers pass 0 for a parameter that a function lacks.
    QLX_REQUIRE(argument.value_or(0) == 0, label, " is ", *argument, ", but '", f.name, "' takes no ", label);
    return 0;
  }
  const std::optional<float> default_value = position == 0 ? f.alpha : f.beta;
  QLX_REQUIRE(argument || default_value, label, " is missing, but '", f.name, "' needs ", f.parameter_count,
              " argument(s)");
  const float value = argument ? static_cast<float>(*argument) : *default_value;
  const bool is_bound = f.kind == Clip || f.kind == ClipV2;
  QLX_REQUIRE(is_bound ? !std::isnan(value) : std::isfinite(value), label, " of '", f.name,
              "' must be a finite number, got ", *argument);
  return value;
}

}  // namespace

Function parse_function(const char* argument, std::string_view name, std::optional<double> alpha,
                        std::optional<double> beta) {
  const bool is_output_form = name.ends_with(kOutputForm);
  const std::string_view base_name =
      name.empty() ? "none" : name.substr(0, name.size() - is_output_form * kOutputForm.size());
  for (const NamedFunction& named : kFunctions) {
    if (named.name != base_name || (is_output_form && !named.has_output_form)) continue;
    const Function f{named.kind, resolve_parameter(named, 0, alpha), resolve_parameter(named, 1, beta), is_output_form};
    if (f.kind == Clip || f.kind == ClipV2) {
      QLX_REQUIRE(f.alpha <= f.beta, "'", name, "' needs alpha <= beta, got ", f.alpha, " and ", f.beta);
    } else if (is_output_form) {
      QLX_REQUIRE(f.alpha >= 0, "alpha of '", name, "' must not be negative, got ", f.alpha);
    }
    QLX_REQUIRE(f.kind != SoftRelu || f.alpha != 0, "alpha of 'soft_relu' must not be 0");
    return f;
  }
  fail(argument, " is '", name, "'; accepted: ", list_function_names());
}

Function parse_post_op(const char* argument, std::string_view name, std::span<const std::optional<double>> values,
                       std::string_view algorithm) {
  for (size_t i = 2; i < values.size(); ++i) {
    QLX_REQUIRE(!values[i], "post_op_args of ", argument, " '", name, "' has ", values.size(),
                " values; accepted: at most 2");
  }
  const bool tanh_gelu = name == "gelu" && algorithm == "tanh";
  QLX_REQUIRE(tanh_gelu || algorithm.empty() || algorithm == "none", "post_op_algorithm of ", argument, " '", name,
              "' is '", algorithm, "'; accepted: '', 'none', and 'tanh' for gelu");
  const auto value = [&](size_t i) { return i < values.size() ? values[i] : std::nullopt; };
  return parse_function(argument, tanh_gelu ? "gelu_tanh" : name, value(0), value(1));
}

FunctionKind to_function_kind(int64_t number) {
  QLX_REQUIRE(number >= 0 && number < static_cast<int64_t>(Count), "post_op is ", number,
              ", which is no elementwise function's number");
  return static_cast<FunctionKind>(number);
}

std::string_view get_function_name(FunctionKind kind) {
  return std::ranges::find(kFunctions, kind, &NamedFunction::kind)->name;
}

}  // namespace qlx
