#include "torch/call.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace qlx::ops {

DType require_dtype(const char* name, ScalarType type, DTypes accepted) {
  const DType dtype = type.dtype();
  if (std::ranges::find(accepted, dtype) != accepted.end()) return dtype;
  std::ostringstream names;
  for (const DType& accepted_dtype : accepted)
    names << (&accepted_dtype == accepted.begin() ? "" : ", ") << ScalarType::of(accepted_dtype);
  fail(name, " has dtype ", type, "; accepted: ", names.str());
}

double require_scale(const char* name, double scale) {
  const bool is_in_range = scale >= kSmallestNormal && scale <= std::numeric_limits<float>::max();
  QLX_REQUIRE(is_in_range, name, " is ", scale, "; accepted: a finite, positive number in float32's normal range");
  return scale;
}

double require_finite(const char* name, double value) {
  QLX_REQUIRE(std::abs(value) <= std::numeric_limits<float>::max(), name, " is ", value, "; accepted: a finite number");
  return value;
}

int64_t require_zero_point(const char* name, int64_t zero_point, DType dtype) {
  const auto [low, high] = get_integer_range(dtype);
  QLX_REQUIRE(zero_point >= low && zero_point <= high, name, " is ", zero_point, "; accepted for ",
              ScalarType::of(dtype), ": ", low, " to ", high);
  return zero_point;
}

void Call::require_device(const char* name, const Tensor& tensor) const {
  QLX_REQUIRE(tensor.is_defined(), name, " is None; accepted: a tensor");
  QLX_REQUIRE(tensor.device() == device, name, " is on device ", tensor.device(), "; accepted: ", device,
              ", where the first argument is");
}

DType Call::require(const char* name, const Tensor& tensor, DTypes accepted) const {
  require_device(name, tensor);
  return require_dtype(name, tensor.type(), accepted);
}

template <class Number>
std::optional<double> Call::read_host_tensor(const TensorOrScalar<Number>& parameter, DTypes accepted) const {
  QLX_REQUIRE(!parameter.number, parameter.name, " is set as both a tensor and a number; accepted: one of them");
  if (device.is_cpu() || !parameter.tensor.device().is_cpu() || parameter.tensor.numel() != 1) {
    return require(parameter.name, parameter.tensor, accepted), std::nullopt;
  }
  return read<double>(parameter.tensor.input_data(), require_dtype(parameter.name, parameter.tensor.type(), accepted),
                      0);
}

std::optional<double> Call::read_host_value(const Scale& scale) const {
  if (scale.tensor) return read_host_tensor(scale, kScaleTypes);
  return require_scale(scale.name, scale.number.value_or(1));
}

std::optional<double> Call::read_host_value(const ZeroPoint& zero_point, DType quantized) const {
  if (zero_point.tensor) return read_host_tensor(zero_point, kZeroPointTypes);
  return require_zero_point(zero_point.name, zero_point.number.value_or(0), quantized);
}

const Tensor& Call::retain(Tensor tensor) { return temporaries_.emplace_front(std::move(tensor)); }

void* Call::read_contiguous(const char* name, const Tensor& tensor, DTypes accepted, Sizes shape) {
  require(name, tensor, accepted);
  QLX_REQUIRE(std::ranges::equal(tensor.sizes(), shape), name, " has shape ", ShapeFormatter{tensor.sizes()},
              "; accepted: ", ShapeFormatter{shape});
  return contiguous(tensor).input_data();
}

Matrix Call::read_rows(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  if (tensor.is_contiguous()) return {tensor.input_data(), tensor.dtype(), sizes.back()};
  const std::optional<int64_t> stride = find_flat_stride(get_leading_dims(sizes), get_leading_dims(strides));
  if (stride && (sizes.back() == 1 || strides.back() == 1)) return {tensor.input_data(), tensor.dtype(), *stride};
  return read_rows(contiguous(tensor));
}

StridedOperand Call::read_values(const Tensor& tensor) {
  const std::optional<int64_t> stride = find_flat_stride(tensor.sizes(), tensor.strides());
  return stride ? StridedOperand{tensor.input_data(), tensor.dtype(), *stride} : read_values(contiguous(tensor));
}

}  // namespace qlx::ops
