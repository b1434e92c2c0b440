// A LinearProblem as launches. The usual layer needs the prologue and one matmul; an operand that oneDNN's tuned
// kernel cannot read in place costs one more.
#include "core/error.h"
#include "sycl/input.h"

namespace qlx::xpu {
namespace {

Matrix allocate_floats(XpuBackend& backend, int64_t row_count, int64_t column_count) {
  return {backend.allocate(row_count * column_count * sizeof(float)), DType::F32, column_count};
}

class LayerRunner {
 public:
  // Writes `out`, multiplied by `gate` if that is not null.
  LayerRunner(XpuBackend& backend, const LinearProblem& problem, const MatmulInput& input, const Layer& layer,
              const Matrix& out, const float* gate)
      : backend_(backend),
        problem_(problem),
        input_(input),
        layer_(layer),
        out_(out),
        gate_(gate),
        row_count_(problem.input.row_count),
        channel_count_(layer.weight.channel_count) {}

  // False if oneDNN has no such matmul. With `widen` it is given no 16-bit floats, which some devices lack.
  bool run_with_onednn(bool widen) {
    widen_ = widen;
    const bool is_fused = is_fusable(layer_.post_op.kind) && is_supported(out_.dtype);
    const Matrix product = is_fused ? out_ : allocate_floats(backend_, row_count_, channel_count_);
    d_ = {.row_count = row_count_,
          .channel_count = channel_count_,
          .depth = input_.encoding.padded_depth,
          .types = MatmulTypes::from_format(input_.values.dtype, input_.encoding.block_size, layer_.weight.format),
          .out_dtype = product.dtype,
          .x_stride = input_.values.row_stride,
          .out_stride = row_count_ == 1 ? channel_count_ : product.row_stride,
          .has_row_multipliers = input_.terms.multipliers != nullptr,
          .has_row_sums = layer_.row_sums != nullptr,
          .has_gate = gate_ != nullptr};
    if (is_fused) {
      std::tie(d_.function, d_.alpha, d_.beta) =
          std::tie(layer_.post_op.kind, layer_.post_op.alpha, layer_.post_op.beta);
      d_.has_nan_mask = input_.terms.nan_mask && d_.function != FunctionKind::None;
      d_.out_inverse_scale = layer_.out_inverse_scale;
      d_.out_zero_point = layer_.out_zero_point;
    }
    pointers_[kOut] = product.data;
    pointers_[kGate] = gate_;
    bind_input();
    bind_weight();
    bind_vectors();
    pointers_[kOther] = get_dense_other(d_.other);
    const std::shared_ptr<Primitive> matmul = backend_.get_device_state().get_matmul(d_);
    if (!matmul) return false;
    if (gather_) backend_.launch<1>(KernelId::gather, *gather_, gather_size_, kWorkGroupSize);
    backend_.execute(*matmul, pointers_);
    if (!is_fused) apply_post_op(product);
    return true;
  }

  void run_with_sycl_kernel() {
    DenseOperand other;
    const void* other_data = get_dense_other(other);
    PackedWeight weight = describe_packed_weight(layer_.weight.layout == Layout::Plain ? pack_weight() : layer_.weight);
    if (weight.format.group_size == 0) weight.scales = layer_.scale;
    MatmulArguments arguments{
        .x = input_.values,
        .out = out_,
        .terms = input_.terms,
        .weight = weight,
        .experts = problem_.experts.indices.data ? problem_.experts : ExpertSelection{.row_count = row_count_},
        .bias = layer_.bias,
        .row_sums = layer_.row_sums,
        .gate = gate_,
        .other = {other_data, other.dtype, other.row_count > 1 ? other.column_count : 0, other.column_count > 1},
        .post_op = layer_.post_op,
        .out_inverse_scale = layer_.out_inverse_scale,
        .out_zero_point = layer_.out_zero_point};
    const sycl::range<2> range(ceil_div(channel_count_, kChannelsPerWorkGroup),
                               arguments.experts.row_count * kWorkGroupSize);
    backend_.launch(KernelId::matmul, arguments, range, sycl::range<2>(1, kWorkGroupSize));
  }

 private:
  bool is_supported(DType dtype) const {
    return to_onednn_type(dtype) != dnnl::memory::data_type::undef && !(widen_ && get_element_bytes(dtype) == 2);
  }

  // `values` as an aligned, contiguous array of `dtype`. One launch converts all that are not.
  const void* get_array(const StridedOperand& values, int64_t count, DType dtype) {
    if (values.dtype == dtype && is_aligned(values.data) && (count == 1 || values.stride == 1)) return values.data;
    void* array = backend_.allocate(count * get_element_bytes(dtype));
    if (!gather_) gather_.emplace();
    gather_->lists[gather_count_++] = {values, array, count, dtype == DType::I32};
    gather_size_ = maximum(gather_size_, count);
    return array;
  }

  Granularity bind_parameter(MatmulPointer pointer, const StridedOperand& values, int64_t count, DType dtype) {
    if (!is_given(values)) return Granularity::None;
    if (!values.data) {
      host_zero_points_[pointer] = read_zero_point(values, 0);
      pointers_[pointer] = dtype == DType::F32 ? static_cast<const void*>(&values.number) : &host_zero_points_[pointer];
      return Granularity::HostScalar;
    }
    if (values.stride == 0) count = 1;
    pointers_[pointer] = get_array(values, count, dtype);
    return count == 1 ? Granularity::DeviceScalar : Granularity::Array;
  }

  Granularity bind_groups(MatmulPointer pointer, const StridedOperand& values) {
    pointers_[pointer] = values.data;
    return values.data ? Granularity::Array : Granularity::None;
  }

  void bind_input() {
    pointers_[kX] = input_.values.data;
    pointers_[kRowMultipliers] = input_.terms.multipliers;
    pointers_[kNanMask] = input_.terms.nan_mask;
    d_.x_scale = input_.encoding.block_size ? bind_groups(kXScale, input_.scale)
                                            : bind_parameter(kXScale, input_.scale, row_count_, DType::F32);
    d_.x_zero_point = bind_parameter(kXZeroPoint, input_.zero_point, row_count_, DType::I32);
  }

  Weight pack_weight() {
    Weight packed = layer_.weight;
    std::tie(packed.layout, packed.channel_stride, packed.depth_stride) =
        std::tuple(Layout::PaddedRows, get_padded_row_stride(packed.depth), 1);
    auto* data = static_cast<int8_t*>(backend_.allocate(channel_count_ * packed.channel_stride));
    backend_.pack(layer_.weight, data, channel_count_ * packed.channel_stride);
    packed.data = data;
    return packed;
  }

  // An empty depth becomes a depth of 1, with activations of zero.
  void bind_weight() {
    const Weight& w = layer_.weight;
    if (w.format.group_size != 0) {
      const PackedWeight packed = describe_packed_weight(w);
      pointers_[kWeight] = packed.values;
      d_.channel_stride = packed.row_stride;
      d_.weight_scale = bind_groups(kWeightScale, packed.scales);
      d_.weight_zero_point = bind_groups(kWeightZeroPoint, packed.zero_points);
      d_.weight_zero_point_dtype = DType::I8;
      return;
    }
    const StridedOperand& zero_point = layer_.zero_point;
    if (zero_point.data && zero_point.dtype == DType::I8 && zero_point.stride == 1 && is_aligned(zero_point.data))
      d_.weight_zero_point_dtype = DType::I8;
    d_.weight_scale = bind_parameter(kWeightScale, layer_.scale, channel_count_, DType::F32);
    d_.weight_zero_point = bind_parameter(kWeightZeroPoint, zero_point, channel_count_, d_.weight_zero_point_dtype);

    const bool is_row_major = w.depth_stride == 1 && w.channel_stride >= w.depth;
    const bool is_column_major = w.channel_stride == 1 && w.depth_stride >= channel_count_;
    const bool is_readable = w.depth > 0 && is_aligned(w.data) && (is_row_major || is_column_major);
    const Weight& readable = is_readable ? w : pack_weight();
    pointers_[kWeight] = readable.data;
    d_.channel_stride = readable.channel_stride;
    d_.depth_stride = readable.depth_stride;
  }

  void bind_vectors() {
    if (layer_.row_sums) pointers_[kRowSums] = get_array({layer_.row_sums, DType::F32, 1}, channel_count_, DType::F32);
    const StridedOperand& bias = layer_.bias;
    if (!bias.data) return;
    const bool is_readable = is_supported(bias.dtype) && bias.stride == 1 && is_aligned(bias.data);
    d_.bias = {is_readable ? bias.dtype : DType::F32, 1, channel_count_};
    pointers_[kBias] = get_array(bias, channel_count_, d_.bias.dtype);
  }

  // A binary post-op has no scale of its own, and reads only dense operands.
  const void* get_dense_other(DenseOperand& description) {
    const Addend& other = layer_.other;
    if (!other.values.data) return nullptr;
    const bool has_one_row = row_count_ == 1 || (other.rows.rank == 1 && other.values.strides[0] == 0);
    const int64_t column_count = other.column_stride == 0 ? 1 : channel_count_;
    const bool is_dense = (column_count == 1 || other.column_stride == 1) &&
                          (has_one_row || (other.rows.rank == 1 && other.values.strides[0] == column_count));
    const bool is_readable = is_dense && is_supported(other.values.dtype) && other.scale == 1 &&
                             other.zero_point == 0 && is_aligned(other.values.data);
    description = {is_readable ? other.values.dtype : DType::F32, has_one_row ? 1 : row_count_, column_count};
    if (is_readable) return other.values.data;

    ElementwiseProblem p{.shape = has_one_row ? Shape{1, {1}} : other.rows,
                         .src = other.values,
                         .src_scale = {{}, other.scale},
                         .src_zero_point = {{}, other.zero_point}};
    QLX_REQUIRE(p.shape.rank < kMaxRank, "other's layout leaves more than ", kMaxRank,
                " dimensions that cannot be merged; make it contiguous");
    p.src.strides[p.shape.rank] = other.column_stride;
    p.shape.sizes[p.shape.rank++] = column_count;
    p.dst.data = backend_.allocate(count_elements(p.shape) * sizeof(float));
    for (int64_t d = p.shape.rank - 1, stride = 1; d >= 0; stride *= p.shape.sizes[d--]) p.dst.strides[d] = stride;
    backend_.run(p);
    return p.dst.data;
  }

  void apply_post_op(const Matrix& product) {
    backend_.run(ElementwiseProblem{.shape = {2, {row_count_, channel_count_}},
                                    .src = {product.data, product.dtype, {product.row_stride, 1}},
                                    .dst = {out_.data, out_.dtype, {out_.row_stride, 1}},
                                    .dst_scale = {{}, 1.0 / layer_.out_inverse_scale},
                                    .dst_zero_point = {{}, static_cast<double>(layer_.out_zero_point)},
                                    .function = layer_.post_op,
                                    .range = get_integer_range(out_.dtype)});
  }

  XpuBackend& backend_;
  const LinearProblem& problem_;
  const MatmulInput& input_;
  const Layer& layer_;
  const Matrix out_;
  const float* const gate_;
  const int64_t row_count_, channel_count_;
  bool widen_ = false;
  MatmulDescription d_;
  const void* pointers_[kMatmulPointerCount];
  int32_t host_zero_points_[kMatmulPointerCount];
  std::optional<GatherArguments> gather_;
  int gather_count_ = 0;
  int64_t gather_size_ = 0;
};

}  // namespace

void XpuBackend::run(const LinearProblem& problem) {
  std::optional<MatmulInput> input;
  const float* gate = nullptr;
  for (const Layer& layer : get_layers(problem)) {
    const InputEncoding encoding = select_input_encoding(get_device_state(), problem, layer.weight.format);
    if (!input || input->encoding != encoding) input = prepare_input(*this, problem, encoding);
    const int64_t channel_count = layer.weight.channel_count;
    if (channel_count == 0) continue;
    const Matrix out = layer.out.data ? layer.out : allocate_floats(*this, problem.input.row_count, channel_count);
    const auto make_runner = [&] {
      return LayerRunner(*this, problem, *input, layer, out, layer.gate ? layer.gate : gate);
    };
    if (encoding.uses_onednn) {
      QLX_REQUIRE(make_runner().run_with_onednn(false) || make_runner().run_with_onednn(true),
                  "oneDNN has no matmul for this layer on this device; ONEDNN_VERBOSE=dispatch shows why");
    } else {
      make_runner().run_with_sycl_kernel();
    }
    if (!layer.out.data) gate = static_cast<const float*>(out.data);
  }
}

}  // namespace qlx::xpu
