// The integer that the operators take as `format`: a WeightFormat and its Layout.
#pragma once

#include "torch/call.h"

namespace qlx::ops {

struct PackedFormat {
  Layout layout;
  WeightFormat format;
};

// Raises for a code that make_format_code() cannot return.
PackedFormat parse_format_code(int64_t code);

int64_t make_format_code(const std::string& backend, const std::string& value_type, int64_t group_size,
                         const std::string& zero_point_type, ScalarType scale_dtype);
// The arguments of make_format_code(), with the dtype by name.
std::tuple<std::string, std::string, int64_t, std::string, std::string> describe_format_code(int64_t code);

Layout parse_backend_name(const std::string& backend);
// Raises unless a weight in `layout` can be used by `call`. `remedy` ends the message.
void require_layout(const Call& call, const char* name, Layout layout, const char* remedy);

}  // namespace qlx::ops
