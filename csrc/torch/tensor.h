// An owned tensor handle on PyTorch's stable C interface. Unlike torch::stable::Tensor it costs
// no allocation of its own, which matters in calls that take microseconds.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <iosfwd>
#include <span>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"

namespace qlx::ops {

inline void check(AOTITorchError status) {
  QLX_REQUIRE(status == AOTI_TORCH_SUCCESS, torch_exception_get_what_without_backtrace());
}

using Sizes = std::span<const int64_t>;
using Dims = std::vector<int64_t>;

// Prints as [2, 3].
struct ShapeFormatter {
  Sizes sizes;
};
std::ostream& operator<<(std::ostream&, ShapeFormatter);

// One of torch's dtypes, known to the back ends or not.
struct ScalarType {
  int32_t code;
  static ScalarType of(DType);
  DType dtype() const;
};
std::ostream& operator<<(std::ostream&, ScalarType);

struct Device {
  int32_t type, index;
  bool operator==(const Device&) const = default;
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
};
std::ostream& operator<<(std::ostream&, Device);

// Empty where an optional argument was None.
class Tensor {
 public:
  explicit Tensor(AtenTensorHandle handle = nullptr) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor& operator=(Tensor&& other) noexcept { return std::swap(handle_, other.handle_), *this; }
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }

  static Tensor empty(Sizes sizes, ScalarType type, Device device);

  explicit operator bool() const { return handle_; }
  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }

  // PyTorch accepts None for a required tensor.
  bool is_defined() const { return get(aoti_torch_is_defined); }
  int64_t rank() const { return get(aoti_torch_get_dim); }
  int64_t numel() const { return get(aoti_torch_get_numel); }
  Sizes sizes() const { return {get(aoti_torch_get_sizes), static_cast<size_t>(rank())}; }
  Sizes strides() const { return {get(aoti_torch_get_strides), static_cast<size_t>(rank())}; }
  bool is_contiguous() const { return get(aoti_torch_is_contiguous); }
  ScalarType type() const { return {get(aoti_torch_get_dtype)}; }
  DType dtype() const { return type().dtype(); }
  Device device() const { return {get(aoti_torch_get_device_type), get(aoti_torch_get_device_index)}; }
  // Reading must not unshare a copy-on-write tensor. Problems hold one pointer type for both.
  void* input_data() const { return const_cast<void*>(get(torch_get_const_data_ptr)); }
  void* output_data() const { return get(torch_get_mutable_data_ptr); }

  Tensor share() const { return Tensor(get(aoti_torch_new_tensor_handle)); }
  Tensor view(Sizes sizes, Sizes strides) const;
  Tensor contiguous_copy() const;
  // Keeps the order of the dimensions in memory, as PyTorch's elementwise operators do.
  Tensor empty_like(ScalarType type) const;
  void copy_from(const Tensor& source) const { check(aoti_torch_copy_(handle_, source.handle_, 0)); }

 private:
  template <class T>
  T get(AOTITorchError (*getter)(AtenTensorHandle, T*)) const {
    T value;
    check(getter(handle_, &value));
    return value;
  }

  AtenTensorHandle handle_;
};

Dims get_contiguous_strides(Sizes sizes);

}  // namespace qlx::ops
