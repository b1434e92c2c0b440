// The oneDNN matmul of a layer. It is built from its description alone, which is its cache key.
#pragma once

#include "core/functions.h"
#include "core/xpu_layout.h"
#include "sycl/primitive.h"

namespace qlx::xpu {

// The indices of a matmul's pointers.
enum MatmulPointer {
  kX,
  kWeight,
  kOut,
  kXScale,
  kXZeroPoint,
  kWeightScale,
  kWeightZeroPoint,
  kRowSums,
  kRowMultipliers,
  kBias,
  kOther,
  kGate,
  kNanMask,
  kMatmulPointerCount
};

// Of a scale or zero point. An array has one value per row or channel, and per group if there are groups.
enum class Granularity : int32_t { None, HostScalar, DeviceScalar, Array };

// The second operand of a binary post-op, with a size of 1 where it broadcasts, and 0 if it is absent.
struct DenseOperand {
  DType dtype = DType::F32;
  int64_t row_count = 0, column_count = 0;
  auto operator<=>(const DenseOperand&) const = default;
};

// What decides whether a device has a tuned kernel: the input's encoding, and the fields of a WeightFormat.
struct MatmulTypes {
  DType x_dtype;
  int32_t block_size;
  ValueType value_type;
  int32_t group_size;
  ZeroPointType zero_point_type;
  DType scale_dtype;

  static MatmulTypes from_format(DType x_dtype, int32_t block_size, const WeightFormat& format) {
    return {x_dtype, block_size, format.value_type, format.group_size, format.zero_point_type, format.scale_dtype};
  }
  WeightFormat get_format() const { return {value_type, group_size, zero_point_type, scale_dtype}; }
  auto operator<=>(const MatmulTypes&) const = default;
};

struct MatmulDescription {
  int64_t row_count, channel_count, depth;
  MatmulTypes types;
  DType out_dtype = DType::F32;
  int64_t x_stride, out_stride, channel_stride, depth_stride = 1;  // channel_stride is in bytes
  Granularity x_scale, x_zero_point, weight_scale, weight_zero_point;
  DType weight_zero_point_dtype = DType::I32;
  bool has_row_multipliers, has_row_sums, has_gate, has_nan_mask;  // see RowTerms
  DenseOperand bias, other;
  FunctionKind function;
  float alpha, beta, out_inverse_scale = 1;
  int32_t out_zero_point;
  auto operator<=>(const MatmulDescription&) const = default;
};

// Whether oneDNN's GPU post-op is accurate over this function's whole range.
bool is_fusable(FunctionKind);

// Null if oneDNN has no implementation.
std::shared_ptr<Primitive> make_matmul(const dnnl::engine&, const MatmulDescription&);

// For a typical shape. It compiles no kernel.
bool probe_tuned_matmul(const dnnl::engine&, const MatmulTypes&);

}  // namespace qlx::xpu
