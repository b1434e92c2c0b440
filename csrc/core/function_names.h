// From the names that users write to elementwise functions, with their defaults and checks.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "core/functions.h"

namespace qlx {

// A oneDNN name, or "none". `argument` is what the caller calls the name.
Function parse_function(const char* argument, std::string_view name, std::optional<double> alpha,
                        std::optional<double> beta);

// The same, and also the spellings of torch.ops.onednn: leaky_relu, hardtanh, and gelu with an algorithm.
Function parse_post_op(const char* argument, std::string_view name, std::span<const std::optional<double>> values,
                       std::string_view algorithm);

FunctionKind to_function_kind(int64_t number);
std::string_view get_function_name(FunctionKind kind);

}  // namespace qlx
