// One operator call: its device and back end, and the checks that all operators share.
#pragma once

#include <forward_list>
#include <initializer_list>
#include <optional>

#include "core/backend.h"
#include "torch/boxing.h"
#include "torch/strides.h"

namespace qlx::ops {

using DTypes = std::initializer_list<DType>;

inline constexpr DTypes kFloats{DType::F32, DType::BF16, DType::F16};
inline constexpr DTypes kBytes{DType::I8, DType::U8};
inline constexpr DTypes kFloatsAndBytes{DType::F32, DType::BF16, DType::F16, DType::I8, DType::U8};
inline constexpr DTypes kPrepackTypes{DType::I8, DType::E4M3};
inline constexpr DTypes kScaleTypes{DType::F32, DType::BF16, DType::F16, DType::F64};
inline constexpr DTypes kZeroPointTypes{DType::I8,  DType::U8,  DType::I16, DType::U16,
                                        DType::I32, DType::U32, DType::I64, DType::U64};

// A scale or zero point, which the schemas take as either a tensor or a number.
template <class Number>
struct TensorOrScalar {
  const char* name;
  const Tensor& tensor;
  std::optional<Number> number;
  bool is_given() const { return tensor || number; }
};
using Scale = TensorOrScalar<double>;
using ZeroPoint = TensorOrScalar<int64_t>;

DType require_dtype(const char* name, ScalarType type, DTypes accepted);
double require_scale(const char* name, double scale);
double require_finite(const char* name, double value);
int64_t require_zero_point(const char* name, int64_t zero_point, DType dtype);

class Call {
 public:
  // Without a back end, a call only checks its arguments and allocates its outputs.
  Call(Backend* backend, Layout layout, Device device) : backend(backend), layout(layout), device(device) {}

  void require_device(const char* name, const Tensor& tensor) const;
  DType require(const char* name, const Tensor& tensor, DTypes accepted) const;

  // These check a scale or zero point and give its value if that is known on the host: a number,
  // or a one-element CPU tensor beside tensors on another device.
  std::optional<double> read_host_value(const Scale&) const;
  std::optional<double> read_host_value(const ZeroPoint&, DType quantized) const;

  Tensor empty(Sizes sizes, DType dtype) const { return Tensor::empty(sizes, ScalarType::of(dtype), device); }
  // Holds a temporary until the call ends.
  const Tensor& retain(Tensor tensor);
  const Tensor& contiguous(const Tensor& tensor) {
    return tensor.is_contiguous() ? tensor : retain(tensor.contiguous_copy());
  }
  // A tensor of rank 1 or more as rows of its last dimension; copied only if its strides demand it.
  Matrix read_rows(const Tensor& tensor);
  // A tensor's elements in row-major order; copied only if its strides require it.
  StridedOperand read_values(const Tensor& tensor);

  // The data of a tensor that must have exactly this shape; copied unless it is contiguous.
  void* read_contiguous(const char* name, const Tensor& tensor, DTypes accepted, Sizes shape);

  template <class Problem>
  void run(const Problem& problem, bool has_work) {
    if (backend && has_work) backend->run(problem);
  }

  Backend* const backend;
  const Layout layout;
  const Device device;

 private:
  template <class Number>
  std::optional<double> read_host_tensor(const TensorOrScalar<Number>&, DTypes accepted) const;

  std::forward_list<Tensor> temporaries_;
};

}  // namespace qlx::ops
