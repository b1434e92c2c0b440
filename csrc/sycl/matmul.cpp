#include "sycl/matmul.h"

#include <optional>

namespace qlx::xpu {
namespace {

using dnnl::algorithm;
using dnnl::memory;

// The other functions run in the SYCL kernel. On the GPU, oneDNN's soft_relu overflows for alpha > 1, its pow
// gives NaN for 0^0, and its exp, log and mish lose digits to the hardware's base-2 instructions.
std::optional<algorithm> to_algorithm(FunctionKind kind) {
  switch (kind) {
    case FunctionKind::Relu:
      return algorithm::eltwise_relu;
    case FunctionKind::Elu:
      return algorithm::eltwise_elu;
    case FunctionKind::Swish:
      return algorithm::eltwise_swish;
    case FunctionKind::Linear:
      return algorithm::eltwise_linear;
    case FunctionKind::HardSigmoid:
      return algorithm::eltwise_hardsigmoid;
    case FunctionKind::HardSwish:
      return algorithm::eltwise_hardswish;
    case FunctionKind::Clip:
    case FunctionKind::ClipV2:
      return algorithm::eltwise_clip;
    case FunctionKind::Tanh:
      return algorithm::eltwise_tanh;
    case FunctionKind::Square:
      return algorithm::eltwise_square;
    case FunctionKind::Abs:
      return algorithm::eltwise_abs;
    case FunctionKind::Sqrt:
      return algorithm::eltwise_sqrt;
    case FunctionKind::Logistic:
      return algorithm::eltwise_logistic;
    case FunctionKind::GeluErf:
      return algorithm::eltwise_gelu_erf;
    case FunctionKind::GeluTanh:
      return algorithm::eltwise_gelu_tanh;
    case FunctionKind::Round:
      return algorithm::eltwise_round;
    default:
      return std::nullopt;
  }
}

memory::desc get_layout(const DenseOperand& operand) {
  if (operand.row_count == 0) return {};
  return {{operand.row_count, operand.column_count}, to_onednn_type(operand.dtype), memory::format_tag::ab};
}

memory::data_type get_weight_type(const WeightFormat& format) {
  if (format.value_type == ValueType::Int4)
    return get_xpu_xor_mask(format) ? memory::data_type::s4 : memory::data_type::u4;
  return format.value_type == ValueType::Int8 ? memory::data_type::s8 : memory::data_type::f8_e4m3;
}

// The primitive descriptor of a MatmulDescription, and the arguments that it takes.
class MatmulBuilder {
 public:
  MatmulBuilder(const dnnl::engine& engine, const MatmulDescription& description) : d_(description) {
    const WeightFormat format = d_.types.get_format();
    const int64_t values_per_byte = format.value_type == ValueType::Int4 ? 2 : 1;
    const memory::desc x({d_.row_count, d_.depth}, to_onednn_type(d_.types.x_dtype), memory::dims{d_.x_stride, 1});
    const memory::desc weight({d_.depth, d_.channel_count}, get_weight_type(format),
                              memory::dims{d_.depth_stride, d_.channel_stride * values_per_byte});
    const memory::desc out({d_.row_count, d_.channel_count}, to_onednn_type(d_.out_dtype),
                           memory::dims{d_.out_stride, 1});
    arguments = {{DNNL_ARG_SRC, kX, x}, {DNNL_ARG_WEIGHTS, kWeight, weight}, {DNNL_ARG_DST, kOut, out}};
    // oneDNN adds its bias before all post-ops, so with row multipliers the layer's bias is a post-op instead.
    const DenseOperand row_sums{DType::F32, d_.has_row_sums ? 1 : 0, d_.channel_count};
    const memory::desc bias = get_layout(d_.has_row_multipliers ? row_sums : d_.bias);
    if (!bias.is_zero()) arguments.push_back({DNNL_ARG_BIAS, d_.has_row_multipliers ? kRowSums : kBias, bias});

    attributes_.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    // Before version 3.13, a GEMM that splits the depth among work-groups cannot be captured in a graph.
    attributes_.set_deterministic(std::pair(dnnl::version()->major, dnnl::version()->minor) < std::pair(3, 13));
    if (!is_byte_integer(d_.types.x_dtype)) attributes_.set_fpmath_mode(get_math_mode(), /*apply_to_int=*/true);
    add_parameter(DNNL_ARG_ATTR_SCALES, DNNL_ARG_SRC, kXScale, d_.x_scale, DType::F32, d_.types.block_size);
    add_parameter(DNNL_ARG_ATTR_ZERO_POINTS, DNNL_ARG_SRC, kXZeroPoint, d_.x_zero_point, DType::I32, 0);
    add_parameter(DNNL_ARG_ATTR_SCALES, DNNL_ARG_WEIGHTS, kWeightScale, d_.weight_scale, format.scale_dtype,
                  format.group_size);
    add_parameter(DNNL_ARG_ATTR_ZERO_POINTS, DNNL_ARG_WEIGHTS, kWeightZeroPoint, d_.weight_zero_point,
                  d_.weight_zero_point_dtype, format.group_size);
    add_post_ops();
    descriptor = {engine, x, weight, bias, out, attributes_, /*allow_empty=*/true};
    // The CPU engine replaces the GPU in tests. Without VNNI, only its reference kernel does not saturate.
    while (descriptor && runs_on_cpu(engine) && !is_reference(descriptor) && descriptor.next_impl()) continue;
  }

  dnnl::matmul::primitive_desc descriptor;
  std::vector<ArgumentDescription> arguments;

 private:
  dnnl::fpmath_mode get_math_mode() const {
    if (d_.types.x_dtype == DType::F32) return dnnl::fpmath_mode::strict;
    return d_.types.x_dtype == DType::F16 ? dnnl::fpmath_mode::f16 : dnnl::fpmath_mode::bf16;
  }

  void add_parameter(int kind, int operand, MatmulPointer pointer, Granularity granularity, DType dtype,
                     int64_t group_size) {
    if (granularity == Granularity::None) return;
    const bool is_scale = kind == DNNL_ARG_ATTR_SCALES, is_input = operand == DNNL_ARG_SRC;
    const memory::data_type type = to_onednn_type(dtype);
    if (granularity == Granularity::HostScalar) {
      is_scale ? attributes_.set_host_scale(operand, type) : attributes_.set_host_zero_point(operand, type);
      arguments.push_back({kind | operand, pointer, memory::desc::host_scalar(type)});
      return;
    }
    // oneDNN expresses "per row" as one group that spans the depth. Per-channel zero points need that form too:
    // with a plain mask, its CPU engine gives wrong sums.
    const bool is_scalar = granularity == Granularity::DeviceScalar;
    const bool is_grouped = !is_scalar && (is_input || !is_scale || group_size != 0);
    if (group_size == 0) group_size = d_.depth;
    const int mask = is_scalar ? 0 : is_grouped ? 3 : 2;
    const memory::dims groups = !is_grouped ? memory::dims{}
                                : is_input  ? memory::dims{1, group_size}
                                            : memory::dims{group_size, 1};
    is_scale ? attributes_.set_scales(operand, mask, groups, type)
             : attributes_.set_zero_points(operand, mask, groups, type);
    const int64_t count = is_scalar ? 1 : (is_input ? d_.row_count : d_.channel_count) * (d_.depth / group_size);
    arguments.push_back({kind | operand, pointer, memory::desc({count}, type, memory::format_tag::a)});
  }

  void add_post_ops() {
    dnnl::post_ops post_ops;
    const auto append_binary = [&](bool is_used, algorithm operation, MatmulPointer pointer,
                                   const DenseOperand& operand) {
      if (!is_used || operand.row_count == 0) return;
      arguments.push_back(
          {DNNL_ARG_ATTR_MULTIPLE_POST_OP(post_ops.len()) | DNNL_ARG_SRC_1, pointer, get_layout(operand)});
      post_ops.append_binary(operation, get_layout(operand));
    };
    const DenseOperand per_row{DType::F32, d_.row_count, 1};
    append_binary(d_.has_row_multipliers, algorithm::binary_mul, kRowMultipliers, per_row);
    append_binary(d_.has_row_multipliers, algorithm::binary_add, kBias, d_.bias);
    append_binary(true, algorithm::binary_add, kOther, d_.other);
    if (d_.function != FunctionKind::None) post_ops.append_eltwise(*to_algorithm(d_.function), d_.alpha, d_.beta);
    append_binary(d_.has_gate, algorithm::binary_mul, kGate, {DType::F32, d_.row_count, d_.channel_count});
    append_binary(d_.has_nan_mask, algorithm::binary_add, kNanMask, per_row);
    // Not attributes: the GPU folds a host-side output scale into the product, before the bias,
    // and it adds the zero point before it rounds.
    if (d_.out_inverse_scale != 1) post_ops.append_eltwise(algorithm::eltwise_linear, d_.out_inverse_scale, 0);
    if (d_.out_zero_point != 0) {
      post_ops.append_eltwise(algorithm::eltwise_round, 0, 0);
      post_ops.append_eltwise(algorithm::eltwise_linear, 1, static_cast<float>(d_.out_zero_point));
    }
    attributes_.set_post_ops(post_ops);
  }

  const MatmulDescription& d_;
  dnnl::primitive_attr attributes_;
};

}  // namespace

bool is_fusable(FunctionKind kind) { return kind == FunctionKind::None || to_algorithm(kind); }

std::shared_ptr<Primitive> make_matmul(const dnnl::engine& engine, const MatmulDescription& description) {
  const MatmulBuilder builder(engine, description);
  return builder.descriptor ? std::make_shared<Primitive>(builder.descriptor, builder.arguments) : nullptr;
}

bool probe_tuned_matmul(const dnnl::engine& engine, const MatmulTypes& types) {
  constexpr int64_t kSize = 512;
  const bool has_zero_points = types.zero_point_type == ZeroPointType::Integer;
  const MatmulDescription description{.row_count = 32,
                                      .channel_count = kSize,
                                      .depth = kSize,
                                      .types = types,
                                      .x_stride = kSize,
                                      .out_stride = kSize,
                                      .channel_stride = kSize,
                                      .x_scale = types.block_size ? Granularity::Array : Granularity::None,
                                      .weight_scale = Granularity::Array,
                                      .weight_zero_point = has_zero_points ? Granularity::Array : Granularity::None,
                                      .weight_zero_point_dtype = DType::I8};
  const MatmulBuilder builder(engine, description);
  return builder.descriptor && (runs_on_cpu(engine) || !is_reference(builder.descriptor));
}

}  // namespace qlx::xpu
