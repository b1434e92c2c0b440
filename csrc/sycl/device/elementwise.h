// One work-item's chunk of an ElementwiseProblem, and its element of the lists that a matmul needs.
#pragma once

#include "core/derivatives.h"
#include "sycl/device/chunks.h"

namespace qlx::xpu {

// The part of the formula that a kernel is compiled for.
enum class Operation { Copy, Convert, Function, Derivative, Any };

// The range has the last two dimensions of the shape, after one for all the others.
template <Operation Compiled, int Rank>
class ElementwiseChunk {
  static constexpr int kWidth = kElementwiseChunkSize<Rank>;
  using Values = Vector<float, kWidth>;
  using Operand = ElementwiseOperand<Rank>;

 public:
  QLX_LAMBDA explicit ElementwiseChunk(const ElementwiseArguments<Rank>& arguments) : p_(arguments) {
    const sycl::nd_item<3> item = get_item<3>();
    int64_t outer = item.get_global_id(0);
    QLX_FOR_EACH(i, Rank - 3) {
      const int64_t size = p_.sizes[Rank - 3 - i];
      position_[Rank - 3 - i] = outer % size;
      outer /= size;
    }
    position_[0] = outer;
    position_[Rank - 2] = item.get_global_id(1);
    position_[Rank - 1] = item.get_global_id(2) * kWidth;
  }

  QLX_LAMBDA void run() const {
    if (position_[Rank - 2] >= p_.sizes[Rank - 2] || position_[Rank - 1] >= p_.sizes[Rank - 1]) return;
    const Span dst = get_span(p_.dst);
    if (selects(Operation::Copy, p_.is_copy))
      return store_bits<kWidth>(dst, load_bits<kWidth>(get_span(p_.src)) ^ p_.xor_mask);

    Values v = (load<TypeSet::All, kWidth>(get_span(p_.src)) - load_parameter(p_.src_zero_point)) *
               load_parameter(p_.src_scale);
    if (p_.sum_scale != 0) v += p_.sum_scale * load<TypeSet::All, kWidth>(dst);
    if (selects(Operation::Derivative, p_.gradient.data)) {
      visit_derivative(p_.function, [&](auto derivative) QLX_LAMBDA {
        QLX_FOR_EACH(i, kWidth) v[i] = derivative(v[i]);
      });
      v *= load<TypeSet::Floats, kWidth>(get_span(p_.gradient)) * p_.function_scale;
    } else if (selects(Operation::Function, true)) {
      visit_function(p_.function, [&](auto function) QLX_LAMBDA { QLX_FOR_EACH(i, kWidth) v[i] = function(v[i]); });
      v *= p_.function_scale;
    }
    if (selects(Operation::Convert, true) && p_.stochastic) return store_stochastically(dst, v);

    v *= p_.dst_scale.data ? 1.f / load_parameter(p_.dst_scale) : Values(p_.dst_scale.number);
    if (is_integer(dst.dtype)) {
      QLX_FOR_EACH(i, kWidth) v[i] = p_.round_last ? v[i] : round_half_even(v[i]);
      v += load_parameter(p_.dst_zero_point);
    }
    store<TypeSet::All, kWidth>(dst, v, {0, p_.range});
  }

 private:
  QLX_INLINE bool selects(Operation operation, bool is_requested) {
    return Compiled == operation || (Compiled == Operation::Any && is_requested);
  }

  QLX_LAMBDA Span get_span(const Operand& operand) const {
    int64_t offset = 0;
    QLX_FOR_EACH(d, Rank) offset += position_[d] * operand.strides[d];
    const int32_t count = minimum<int64_t>(p_.sizes[Rank - 1] - position_[Rank - 1], kWidth);
    return {operand.data, operand.dtype, offset, operand.strides[Rank - 1], count};
  }

  QLX_LAMBDA Values load_parameter(const Operand& operand) const {
    if (!operand.data) return operand.number;
    const Span span = get_span(operand);
    if (span.dtype == DType::F32 && span.stride == 1)
      return load<TypeSet::Floats, kWidth>({span.data, DType::F32, span.offset, 1, span.count});
    Values values = 0;
#pragma unroll 1
    for (int32_t first = 0; first < (span.stride == 0 ? 1 : span.count); ++first) {
      const float value = read(span.data, span.dtype, span.offset + first * span.stride);
      QLX_FOR_EACH(i, kWidth) values[i] = i >= first ? value : values[i];
    }
    return values;
  }

  QLX_LAMBDA void store_stochastically(const Span& dst, Values values) const {
    Vector<uint32_t, kWidth> bits = 0;
    QLX_FOR_EACH(i, kWidth) {
      const int64_t position = dst.offset + i * dst.stride;
      bits[i] = generate_random_bits(p_.seed, static_cast<uint32_t>(position >> 32), static_cast<uint32_t>(position));
    }
    visit_narrow_float(dst.dtype, [&]<class C>(C) QLX_LAMBDA {
      QLX_FOR_EACH(i, kWidth) bits[i] = narrow_stochastically<typename C::Format>(values[i], bits[i]);
    });
    store_bits<kWidth>(dst, bits);
  }

  const ElementwiseArguments<Rank>& p_;
  int64_t position_[Rank];
};

QLX_INLINE void gather_element(const GatherArguments& p) {
  const int64_t index = get_item().get_global_id(0);
  QLX_FOR_EACH(i, GatherArguments::kCapacity) {
    if (index >= p.lists[i].count) continue;
    const float value = read_value(p.lists[i].src, index);
    static_cast<uint32_t*>(p.lists[i].dst)[index] =
        p.lists[i].to_integers ? to_zero_point(value) : float_to_bits(value);
  }
}

}  // namespace qlx::xpu
