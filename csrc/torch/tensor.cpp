#include "torch/tensor.h"

#include <torch/headeronly/core/DeviceType.h>
#include <torch/headeronly/core/ScalarType.h>

#include <array>

#include "platform/platform.h"
#include "torch/boxing.h"

namespace qlx::ops {
namespace {

#define QLX_CODE(id, name, bytes) aoti_torch_dtype_##name(),
#define QLX_NAME(id, name, bytes) #name,
#define aoti_torch_dtype_float4_e2m1fn_x2 torch_dtype_float4_e2m1fn_x2
#define aoti_torch_dtype_float8_e8m0fnu torch_dtype_float8_e8m0fnu
const std::array kCodes{QLX_DTYPES(QLX_CODE)};
constexpr std::array kNames{QLX_DTYPES(QLX_NAME)};

// A larger tensor is newly mapped, and its 4 KB page faults take longer than computing it.
constexpr int64_t kMinHugePageTensorBytes = 4 << 20;

}  // namespace

ScalarType ScalarType::of(DType dtype) { return {kCodes[static_cast<size_t>(dtype)]}; }

DType ScalarType::dtype() const {
  size_t i = 0;
  while (i < kCodes.size() && kCodes[i] != code) ++i;
  return static_cast<DType>(i);
}

std::ostream& operator<<(std::ostream& out, ShapeFormatter shape) {
  out << '[';
  for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i ? ", " : "") << shape.sizes[i];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, ScalarType type) {
  if (type.dtype() != DType::Other) return out << kNames[static_cast<size_t>(type.dtype())];
  for (const char* c = torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(type.code)); *c; ++c) {
    out << static_cast<char>(std::tolower(*c));
  }
  return out;
}

std::ostream& operator<<(std::ostream& out, Device device) {
  const int32_t type = device.type;
  out << (device.is_cpu()                         ? "cpu"
          : type == aoti_torch_device_type_xpu()  ? "xpu"
          : type == aoti_torch_device_type_cuda() ? "cuda"
          : type == aoti_torch_device_type_meta() ? "meta"
          : type == aoti_torch_device_type_mps()  ? "mps"
                                                  : "another device");
  return device.index >= 0 ? out << ':' << device.index : out;
}

Dims get_contiguous_strides(Sizes sizes) {
  Dims strides(sizes.size(), 1);
  for (size_t d = sizes.size(); d > 1; --d) {
    QLX_REQUIRE(!__builtin_mul_overflow(strides[d - 1], maximum<int64_t>(sizes[d - 1], 1), &strides[d - 2]),
                "the shape ", ShapeFormatter{sizes}, " overflows 64 bits");
  }
  return strides;
}

Tensor Tensor::empty(Sizes sizes, ScalarType type, Device device) {
  AtenTensorHandle handle;
  check(aoti_torch_empty_strided(sizes.size(), sizes.data(), get_contiguous_strides(sizes).data(), type.code,
                                 device.type, device.index, &handle));
  Tensor tensor(handle);
  const int64_t byte_count = tensor.numel() * aoti_torch_dtype_element_size(type.code);
  if (device.is_cpu() && byte_count >= kMinHugePageTensorBytes)
    platform::request_huge_pages(tensor.output_data(), byte_count);
  return tensor;
}

Tensor Tensor::view(Sizes sizes, Sizes strides) const {
  AtenTensorHandle handle;
  check(aoti_torch__reinterpret_tensor(handle_, sizes.size(), sizes.data(), strides.data(), 0, &handle));
  return Tensor(handle);
}

Tensor Tensor::contiguous_copy() const {
  Tensor copy = empty(sizes(), type(), device());
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::empty_like(ScalarType type) const {
  if (is_contiguous()) return empty(sizes(), type, device());
  return dispatch("aten::empty_like", *this, std::optional(type), std::nullopt, std::nullopt, std::nullopt,
                  std::nullopt);
}

}  // namespace qlx::ops
