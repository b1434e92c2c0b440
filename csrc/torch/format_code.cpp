#include "torch/format_code.h"

#include <algorithm>
#include <array>

namespace qlx::ops {
namespace {

// A code has four bits per field, from the lowest: backend + 1, value type, group size / 32, zero point type and
// scale dtype. Each is an index into one of these lists, so entries can only be appended.
constexpr std::array<std::string_view, 3> kBackendNames{"cpu", "xpu", "reference"},
    kValueTypeNames{"int8", "int4", "fp8_e4m3"}, kZeroPointNames{"none", "integer", "offset"};
constexpr std::array kLayouts{Layout::Panels, Layout::PaddedRows, Layout::Rows};
constexpr std::array kScaleDTypes{DType::F32, DType::BF16, DType::F16};
constexpr int kFieldBits = 4, kFieldCount = 5, kGroupSizeUnit = 32;

size_t get_field(int64_t code, int index) { return code >> (index * kFieldBits) & ((1 << kFieldBits) - 1); }

int64_t parse_name(const char* argument, std::string_view name, const std::array<std::string_view, 3>& names) {
  const auto found = std::ranges::find(names, name);
  QLX_REQUIRE(found != names.end(), argument, " is '", name, "'; accepted: '", names[0], "', '", names[1], "' and '",
              names[2], "'");
  return found - names.begin();
}

bool is_group_size(int64_t size) { return size == 0 || size == 32 || size == 64 || size == 128; }

bool has_encoding(const WeightFormat& format) {
  return is_group_size(format.group_size) && (format.group_size != 0 || format.scale_dtype == DType::F32) &&
         std::ranges::any_of(kEncodings, [&](const Encoding& row) {
           return row.value_type == format.value_type && row.is_grouped == (format.group_size != 0) &&
                  row.zero_point_type == format.zero_point_type;
         });
}

std::string list_encodings(ValueType value_type) {
  std::string text;
  for (const Encoding& row : kEncodings) {
    if (row.value_type != value_type) continue;
    text.append(text.empty() ? "" : "; ").append(row.is_grouped ? "groups" : "group_size 0 and float32 scales");
    text.append(" with '").append(kZeroPointNames[static_cast<size_t>(row.zero_point_type)]).append("'");
  }
  return text;
}

std::string get_dtype_name(DType dtype) { return (std::ostringstream() << ScalarType::of(dtype)).str(); }

}  // namespace

PackedFormat parse_format_code(int64_t code) {
  const size_t backend = get_field(code, 0) - 1, scale_dtype = get_field(code, 4);
  if (code >> (kFieldCount * kFieldBits) == 0 && backend < kLayouts.size() && scale_dtype < kScaleDTypes.size()) {
    const WeightFormat format{static_cast<ValueType>(get_field(code, 1)),
                              static_cast<int32_t>(get_field(code, 2)) * kGroupSizeUnit,
                              static_cast<ZeroPointType>(get_field(code, 3)), kScaleDTypes[scale_dtype]};
    if (has_encoding(format)) return {kLayouts[backend], format};
  }
  fail("format is ", code, "; accepted: a result of torch.ops.qlinear_xpu_info.weight_format");
}

int64_t make_format_code(const std::string& backend, const std::string& value_type, int64_t group_size,
                         const std::string& zero_point_type, ScalarType scale_dtype) {
  QLX_REQUIRE(is_group_size(group_size), "group_size is ", group_size, "; accepted: 0, 32, 64 and 128");
  const int64_t fields[kFieldCount] = {
      parse_name("backend", backend, kBackendNames) + 1, parse_name("value_type", value_type, kValueTypeNames),
      group_size / kGroupSizeUnit, parse_name("zero_point_type", zero_point_type, kZeroPointNames),
      std::ranges::find(kScaleDTypes, require_dtype("scale_dtype", scale_dtype, kFloats)) - kScaleDTypes.begin()};
  const WeightFormat format{static_cast<ValueType>(fields[1]), static_cast<int32_t>(group_size),
                            static_cast<ZeroPointType>(fields[3]), scale_dtype.dtype()};
  QLX_REQUIRE(has_encoding(format), "group_size is ", group_size, ", zero_point_type is '", zero_point_type,
              "' and scale_dtype is ", scale_dtype, "; accepted for value_type '", value_type,
              "': ", list_encodings(format.value_type));
  int64_t code = 0;
  for (int i = 0; i < kFieldCount; ++i) code |= fields[i] << (i * kFieldBits);
  return code;
}

std::tuple<std::string, std::string, int64_t, std::string, std::string> describe_format_code(int64_t code) {
  const WeightFormat format = parse_format_code(code).format;
  return {std::string(kBackendNames[get_field(code, 0) - 1]), std::string(kValueTypeNames[get_field(code, 1)]),
          format.group_size, std::string(kZeroPointNames[get_field(code, 3)]), get_dtype_name(format.scale_dtype)};
}

Layout parse_backend_name(const std::string& backend) {
  return kLayouts[parse_name("backend", backend, kBackendNames)];
}

void require_layout(const Call& call, const char* name, Layout layout, const char* remedy) {
  // A CPU call has no back end if another argument is on another device, and that is the error to report.
  const bool has_mixed_devices = !call.backend && call.device.is_cpu() && layout == Layout::Panels;
  QLX_REQUIRE(layout == call.layout || has_mixed_devices, name, " was packed for ",
              layout == Layout::Panels       ? "the CPU"
              : layout == Layout::PaddedRows ? "the XPU back end"
                                             : "a device without native kernels",
              " but is on device ", call.device, "; ", remedy);
}

}  // namespace qlx::ops
