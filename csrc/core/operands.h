// Plain descriptions of memory, which host code and device kernels both take by value.
#pragma once

#include "core/codec.h"

namespace qlx {

// Of the dimensions that remain once adjacent dimensions with matching strides are merged.
constexpr int kMaxRank = 12;

// A scale, zero point or bias: a number, or a strided array of any dtype.
struct StridedOperand {
  const void* data = nullptr;
  DType dtype = DType::F32;
  int64_t stride = 0;
  float number = 0;
};

QLX_INLINE StridedOperand make_scalar_operand(float value) { return {nullptr, DType::F32, 0, value}; }
QLX_INLINE bool is_given(const StridedOperand& v) { return v.data || v.number != 0; }
QLX_INLINE float read_value(const StridedOperand& v, int64_t i) {
  return v.data ? read(v.data, v.dtype, i * v.stride) : v.number;
}

// Zero points in tensors are never checked, so they are clamped to prevent overflow.
template <class Real>
QLX_INLINE int32_t to_zero_point(Real value, DType quantized = DType::I8) {
  if (quantized == DType::I32) return Codec<DType::I32, int32_t>::encode(value, {0, get_integer_range(DType::I32)});
  return static_cast<int32_t>(clamp<Real>(value, -65536, 65536));
}

QLX_INLINE int32_t read_zero_point(const StridedOperand& v, int64_t i) { return to_zero_point(read_value(v, i)); }

// The values of a row are contiguous.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t row_stride = 0;
};

QLX_INLINE void* get_address(const Matrix& m, int64_t row, int64_t column) {
  return advance(m.data, m.dtype, row * m.row_stride + column);
}

struct Shape {
  int32_t rank = 0;
  int64_t sizes[kMaxRank];
};

// An operand indexed by a Shape. A stride of 0 broadcasts.
struct View {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t strides[kMaxRank];
};

QLX_INLINE int64_t count_elements(const Shape& shape) {
  int64_t count = 1;
  for (int d = 0; d < shape.rank; ++d) count *= shape.sizes[d];
  return count;
}

// Of the element at `position`, counted in row-major order.
QLX_INLINE int64_t get_element_offset(const Shape& shape, const View& view, int64_t position) {
  int64_t offset = 0;
  for (int d = shape.rank - 1; d > 0; --d) {
    offset += position % shape.sizes[d] * view.strides[d];
    position /= shape.sizes[d];
  }
  return offset + position * view.strides[0];
}

// Conservative: in order of stride, each dimension must step past the extent of all those before it.
QLX_INLINE bool may_overlap_itself(int64_t rank, const int64_t* sizes, const int64_t* strides) {
  for (int64_t d = 0; d < rank; ++d) {
    int64_t inner_extent = 0;
    for (int64_t other = 0; other < rank; ++other) {
      if (other != d && strides[other] <= strides[d]) inner_extent += (sizes[other] - 1) * strides[other];
    }
    if (sizes[d] > 1 && strides[d] <= inner_extent) return true;
  }
  return false;
}

}  // namespace qlx
