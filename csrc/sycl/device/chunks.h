// Loads and stores of adjacent values: one vector access where the address allows it, else one access per value.
#pragma once

#include <sycl/sycl.hpp>

#include "sycl/device/arguments.h"

#define QLX_FOR_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

namespace qlx::xpu {

template <class T, int Width>
using Vector = T __attribute__((ext_vector_type(Width)));
using Chunk = Vector<float, kChunkSize>;

template <int Dimensions = 1>
QLX_INLINE sycl::nd_item<Dimensions> get_item() {
  return sycl::ext::oneapi::this_work_item::get_nd_item<Dimensions>();
}

// Element `offset` of `data` and those after it. Only the first `count` exist; the others read as zeros.
struct Span {
  const void* data;
  DType dtype;
  int64_t offset, stride;
  int32_t count;
};

QLX_INLINE Span get_row_span(const Matrix& matrix, int64_t row, int32_t column, int32_t column_count) {
  return {matrix.data, matrix.dtype, row * matrix.row_stride + column, 1, column_count - column};
}

// Of the dtypes that hold tensor data.
QLX_INLINE int32_t get_log2_bytes(DType dtype) {
  return dtype == DType::F32 || dtype == DType::I32 ? 2 : dtype == DType::BF16 || dtype == DType::F16 ? 1 : 0;
}

// Calls `visit` with the address of element `index`, as a pointer to an unsigned integer of its size.
template <class Visitor>
QLX_INLINE void visit_address(const Span& span, int32_t index, Visitor visit) {
  const int32_t log2_bytes = get_log2_bytes(span.dtype);
  char* address =
      static_cast<char*>(const_cast<void*>(span.data)) + ((span.offset + index * span.stride) << log2_bytes);
  if (log2_bytes == 2) return visit(reinterpret_cast<uint32_t*>(address));
  if (log2_bytes == 1) return visit(reinterpret_cast<uint16_t*>(address));
  visit(reinterpret_cast<uint8_t*>(address));
}

template <int Width>
QLX_INLINE bool is_vector(const Span& span) {
  const uintptr_t position = (reinterpret_cast<uintptr_t>(span.data) >> get_log2_bytes(span.dtype)) + span.offset;
  return span.stride == 1 && span.count >= Width && position % Width == 0;
}

// The loops below stay rolled and select by comparison, which keeps the code short and the vector in registers.
template <int Width>
QLX_INLINE Vector<uint32_t, Width> load_bits(const Span& span) {
  Vector<uint32_t, Width> bits = 0;
  if (is_vector<Width>(span)) {
    visit_address(span, 0, [&]<class T>(T* address) QLX_LAMBDA {
      bits = __builtin_convertvector(*reinterpret_cast<Vector<T, Width>*>(address), Vector<uint32_t, Width>);
    });
    return bits;
  }
#pragma unroll 1
  for (int32_t index = 0; index < minimum(span.count, Width); ++index) {
    uint32_t element;
    visit_address(span, index, [&](auto* address) QLX_LAMBDA { element = *address; });
    QLX_FOR_EACH(i, Width) bits[i] = i == index ? element : bits[i];
  }
  return bits;
}

template <int Width>
QLX_INLINE void store_bits(const Span& span, Vector<uint32_t, Width> bits) {
  if (is_vector<Width>(span)) {
    return visit_address(span, 0, [&]<class T>(T* address) QLX_LAMBDA {
      *reinterpret_cast<Vector<T, Width>*>(address) = __builtin_convertvector(bits, Vector<T, Width>);
    });
  }
#pragma unroll 1
  for (int32_t index = 0; index < minimum(span.count, Width); ++index) {
    uint32_t element = 0;
    QLX_FOR_EACH(i, Width) element = i == index ? bits[i] : element;
    visit_address(span, index, [&](auto* address) QLX_LAMBDA { *address = element; });
  }
}

// The dtypes that a load or store is compiled for. Each one adds to the driver's compilation time.
enum class TypeSet { Floats, FloatsAndBytes, All };

template <TypeSet Types, class Visitor>
QLX_INLINE void visit_type(DType dtype, Visitor visit) {
  if constexpr (Types == TypeSet::All) return visit_data_type(dtype, visit);
  if (dtype == DType::BF16) return visit(Codec<DType::BF16, uint16_t, BFloat16>{});
  if (dtype == DType::F16) return visit(Codec<DType::F16, uint16_t, Float16>{});
  if constexpr (Types == TypeSet::FloatsAndBytes) {
    if (dtype == DType::I8) return visit(Codec<DType::I8, int8_t>{});
    if (dtype == DType::U8) return visit(Codec<DType::U8, uint8_t>{});
  }
  visit(Codec<DType::F32, float>{});
}

template <TypeSet Types = TypeSet::Floats, int Width = kChunkSize>
QLX_INLINE Vector<float, Width> load(const Span& span) {
  const Vector<uint32_t, Width> bits = load_bits<Width>(span);
  Vector<float, Width> values = 0;
  visit_type<Types>(span.dtype, [&]<class C>(C) QLX_LAMBDA {
    QLX_FOR_EACH(i, Width) {
      values[i] = C::kDType == DType::F32 ? bits_to_float(bits[i])
                                          : C::template decode<float>(static_cast<typename C::Storage>(bits[i]));
    }
  });
  return values;
}

template <TypeSet Types = TypeSet::Floats, int Width = kChunkSize>
QLX_INLINE void store(const Span& span, Vector<float, Width> values, Saturation saturation = {}) {
  Vector<uint32_t, Width> bits = 0;
  visit_type<Types>(span.dtype, [&]<class C>(C) QLX_LAMBDA {
    QLX_FOR_EACH(i, Width) {
      const float value = values[i];
      bits[i] = C::kDType == DType::F32 ? float_to_bits(value) : static_cast<uint32_t>(C::encode(value, saturation));
    }
  });
  store_bits<Width>(span, bits);
}

QLX_INLINE float sum_chunk(Chunk values) {
  const Vector<float, 4> halves = values.lo + values.hi;
  return (halves.x + halves.y) + (halves.z + halves.w);
}

// Zeros the values from `count` on.
QLX_INLINE Chunk truncate_chunk(Chunk values, int32_t count) {
  QLX_FOR_EACH(i, kChunkSize) values[i] = i < count ? values[i] : 0.f;
  return values;
}

// Input factors, which are 1 if `factors` is null, and 0 from `depth` on.
QLX_INLINE Chunk load_factors(const float* factors, int32_t column, int32_t depth) {
  return factors ? load({factors, DType::F32, column, 1, depth - column}) : truncate_chunk(1.f, depth - column);
}

QLX_INLINE int32_t get_max_magnitude_bits(Chunk values) {
  int32_t largest = 0;
  QLX_FOR_EACH(i, kChunkSize) largest = maximum(largest, get_magnitude_bits(values[i]));
  return largest;
}

// Over the aligned block of 32 or 64 values that holds this work-item's chunk. The whole sub-group must call it.
QLX_INLINE int32_t get_block_max_magnitude_bits(Chunk values, int32_t block_size) {
  int32_t largest = get_max_magnitude_bits(values);
  QLX_FOR_EACH(stage, 3) {
    const int32_t partner = sycl::permute_group_by_xor(get_item().get_sub_group(), largest, 1 << stage);
    if (kChunkSize << stage < block_size) largest = maximum(largest, partner);
  }
  return largest;
}

QLX_INLINE float sum_over_work_group(float value) {
  return sycl::reduce_over_group(get_item().get_group(), value, sycl::plus<float>());
}

}  // namespace qlx::xpu
