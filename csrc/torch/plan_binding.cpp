// Turns the steps of execution plans into problems for one run. Nothing is written until all of them are checked.
#include "torch/attention_mask.h"
#include "torch/linear_problem.h"
#include "torch/plan.h"
#include "torch/token_packing.h"
#include "torch/weight_ops.h"

namespace qlx::ops {
namespace {

class StepBinder {
 public:
  StepBinder(Call& call, const Tensor& rows, const std::vector<Tensor>& tensors, std::vector<Layer>& layers)
      : call_(call),
        tensors_(tensors),
        layers_(layers),
        rows_(static_cast<float*>(rows.output_data())),
        batch_size_(rows.sizes()[0]),
        token_count_(rows.sizes()[1]),
        row_stride_(rows.sizes()[2]) {}

  Sizes slots;  // of the current plan

  RowProgramProblem bind(const RowProgramStep& step) const {
    RowProgramProblem p{rows_,
                        row_stride_,
                        batch_size_,
                        token_count_,
                        static_cast<const RowInstruction*>(step.instructions.input_data()),
                        static_cast<const Segment*>(step.segments.input_data()),
                        step.instruction_count,
                        step.element_count};
    for (size_t i = 0; i < step.operands.size(); ++i) p.tensors[i] = read_operand(step.operands[i]);
    return p;
  }

  LinearProblem bind(const LinearStep& step) const {
    Activations in{.x = get_columns(step.source), .row_count = batch_size_ * token_count_, .depth = step.in_features};
    const size_t first = layers_.size();
    for (const LinearStep::Weights& w : step.layers) {
      Layer& layer = layers_.emplace_back(read_layer(w, in.depth));
      layer.post_op = w.post_op;
      layer.out = get_columns(w.target);
    }
    if (step.is_gated) layers_[first].out = {};
    set_dynamic_prologue(step, layers_[first], in);
    return {in, &layers_[first], std::ssize(step.layers), step.is_gated};
  }

  LinearProblem bind(const ExpertStep& step) const {
    const Tensor &x = get_floats(step.first_slot), &indices = get_floats(step.first_slot + 1),
                 &out = get_floats(step.first_slot + 2);
    const int64_t input_count = x.numel() / step.in_features, row_count = indices.numel();
    QLX_REQUIRE(input_count > 0 && row_count % input_count == 0 && out.numel() / step.out_features == row_count,
                "the experts' input, indices and output have ", x.numel(), ", ", row_count, " and ", out.numel(),
                " elements; accepted: T * ", step.in_features, ", T * S and T * S * ", step.out_features);
    Layer& layer =
        layers_.emplace_back(read_packed_layer(call_, {step.packed, step.format, step.out_features, step.in_features},
                                               Stacking::Stacked, step.bias, step.row_sums));
    layer.out = {out.output_data(), DType::F32, step.out_features};
    Activations in{
        .x = {x.output_data(), DType::F32, step.in_features}, .row_count = input_count, .depth = step.in_features};
    set_dynamic_prologue(step, layer, in);
    return {
        in, &layer, 1, false, {{.data = indices.output_data(), .is_float = true}, row_count, row_count / input_count}};
  }

  AttentionProblem bind(const AttentionStep& step) const {
    AttentionProblem p = step.problem;
    p.batch_size = batch_size_;
    p.query_count = p.key_count = token_count_;
    p.query = get_heads(step.query, p.depth);
    p.key = get_heads(step.key, p.depth);
    p.value = get_heads(step.value, p.value_depth);
    p.out = get_heads(step.target, p.value_depth);
    if (step.cache_slot >= 0) {
      const Tensor& keys = get_tensor(step.cache_slot);
      const int64_t new_count = step.key < 0 ? 0 : token_count_;
      p.key_count = maximum(keys && keys.rank() == 4 ? keys.sizes()[2] : 0, new_count);
      if (new_count > 0) std::tie(p.new_key, p.new_value) = std::tie(p.key, p.value);
      p.key = read_cache("keys", keys, p, p.depth);
      p.value = read_cache("values", get_tensor(step.cache_slot + 1), p, p.value_depth);
    }
    if (const Tensor& bias = get_tensor(step.bias_slot)) p.bias = read_attention_mask(call_, bias, kFloats, p);
    if (const Tensor& mask = get_tensor(step.mask_slot)) p.mask = read_attention_mask(call_, mask, kFloats, p);
    p.is_causal = p.is_causal && token_count_ > 1;  // a single query is the newest token, which sees every key
    if (step.sinks) p.sinks = read_vector(call_, "sinks", step.sinks, p.head_count, kFloats);
    return p;
  }

 private:
  void set_dynamic_prologue(const auto& step, const Layer& layer, Activations& in) const {
    const InputFlags flags = parse_input_flags(step.input_flags);
    in.dynamic = in.allows_headroom = true;
    in.rotate = flags.rotate;
    set_prologue(call_, layer, flags, step.input_factors, in);
  }

  const Tensor& get_floats(int64_t slot) const {
    const Tensor& tensor = get_tensor(slot);
    QLX_REQUIRE(tensor && tensor.is_contiguous() && tensor.numel() > 0, "slot ", slot,
                " is empty or strided; accepted: a contiguous tensor with elements");
    call_.require("an operand of the experts", tensor, {DType::F32});
    return tensor;
  }

  // Checking every weight again would take 5% of a small model's decoding time.
  Layer read_layer(const LinearStep::Weights& w, int64_t in_features) const {
    const bool is_current = !w.bias && w.layer.weight.data == w.packed.input_data() &&
                            (!w.row_sums || w.layer.row_sums == w.row_sums.input_data());
    if (is_current) return w.layer;
    return read_packed_layer(call_, {w.packed, w.format, w.out_features, in_features}, Stacking::Single, w.bias,
                             w.row_sums);
  }

  const Tensor& get_tensor(int64_t slot) const {
    const int64_t index = slot < 0 ? -1 : slots[slot];
    QLX_REQUIRE(index >= -1 && index < std::ssize(tensors_), "a slot has index ", index, "; accepted: -1 to ",
                std::ssize(tensors_) - 1);
    return index < 0 ? static_cast<const Tensor&>(kNoTensor) : tensors_[index];
  }

  Matrix get_columns(int64_t first) const { return {rows_ + first, DType::F32, row_stride_}; }

  HeadTensor get_heads(int64_t first, int64_t depth) const {
    return {rows_ + first, DType::F32, token_count_ * row_stride_, depth, row_stride_};
  }

  TokenTensor read_operand(const RowProgramStep::Operand& operand) const {
    if (const Tensor& weight = operand.weight) {
      const DType dtype = call_.require("a weight", weight, kFloats);
      QLX_REQUIRE(weight.numel() == operand.size && !operand.is_written, "a weight has ", weight.numel(),
                  " elements; accepted: ", operand.size);
      return {call_.contiguous(weight).input_data(), dtype};
    }
    const Tensor& tensor = get_tensor(operand.slot);
    if (!tensor) return {};
    const DType dtype = call_.require("a per-token tensor", tensor, kFloats);
    const Sizes sizes = tensor.sizes();
    const bool fits = sizes.size() >= 2 && (sizes[0] == batch_size_ || (sizes[0] == 1 && !operand.is_written)) &&
                      sizes[1] == token_count_ && multiply_sizes(sizes.subspan(2)) == operand.size &&
                      (tensor.is_contiguous() || !operand.is_written);
    QLX_REQUIRE(fits, "a per-token tensor has shape ", ShapeFormatter{sizes}, "; accepted: [", batch_size_, ", ",
                token_count_, ", ", operand.size, "], and contiguous if it is written");
    return {operand.is_written ? tensor.output_data() : call_.contiguous(tensor).input_data(), dtype,
            sizes[0] == 1 ? 0 : token_count_ * operand.size, operand.size};
  }

  HeadTensor read_cache(const char* name, const Tensor& cache, const AttentionProblem& p, int64_t depth) const {
    QLX_REQUIRE(cache, "the slot of the cached ", name, " is empty; accepted: a tensor");
    const DType dtype = call_.require(name, cache, kFloats);
    const int64_t expected[] = {batch_size_, p.key_head_count, p.key_count, depth};
    const Sizes strides = cache.strides();
    QLX_REQUIRE(std::ranges::equal(cache.sizes(), expected) && (strides[3] == 1 || depth == 1), "the cached ", name,
                " have shape ", ShapeFormatter{cache.sizes()}, "; accepted: ", ShapeFormatter{expected},
                ", with a contiguous last dimension");
    return {p.new_key.data ? cache.output_data() : cache.input_data(), dtype, strides[0], strides[1], strides[2]};
  }

  Call& call_;
  const std::vector<Tensor>& tensors_;
  std::vector<Layer>& layers_;
  float* const rows_;
  const int64_t batch_size_, token_count_, row_stride_;
};

template <class Step>
void add_problems(const StepBinder& binder, const Step& step, std::span<const Sequence> sequences, BoundPlans& bound) {
  if (sequences.empty()) return bound.problems.push_back(binder.bind(step));
  if constexpr (std::is_same_v<Step, AttentionStep>)
    QLX_REQUIRE(step.cache_slot < 0, "token_ranges is not empty; accepted with it: attention without a cache");
  QLX_REQUIRE((!std::is_same_v<Step, ExpertStep>), "token_ranges is not empty; accepted with it: no experts");
  add_packed_problems(binder.bind(step), sequences, bound);
}

}  // namespace

BoundPlans bind_plans(Call& call, const Tensor& rows, const Dims& handles, const std::vector<Tensor>& tensors,
                      const Dims& slots, const Dims& token_ranges) {
  call.require("rows", rows, {DType::F32});
  QLX_REQUIRE(rows.rank() == 3 && rows.is_contiguous() && rows.numel() > 0, "rows has shape ",
              ShapeFormatter{rows.sizes()}, "; accepted: a contiguous [batch, token, width] that is not empty");
  const std::vector<Sequence> sequences = parse_token_ranges(token_ranges, rows.sizes());
  BoundPlans bound;
  size_t step_count = 0, layer_count = 0, slot_count = 0;
  for (PlanHandle handle : handles) {
    const ExecutionPlan& plan = *bound.plans.emplace_back(find_plan(call, handle));
    QLX_REQUIRE(plan.width <= rows.sizes()[2], "rows has width ", rows.sizes()[2], "; accepted: at least ", plan.width);
    slot_count += plan.slot_count;
    step_count += plan.steps.size();
    for (const auto& step : plan.steps) {
      if (const auto* linear = std::get_if<LinearStep>(&step)) layer_count += linear->layers.size();
      layer_count += std::holds_alternative<ExpertStep>(step);
    }
  }
  QLX_REQUIRE(slots.size() == slot_count, "slots has ", slots.size(), " entries; accepted: ", slot_count);
  bound.problems.reserve(step_count);
  bound.layers.reserve(layer_count);  // the problems point into it

  StepBinder binder(call, rows, tensors, bound.layers);
  Sizes remaining_slots = slots;
  for (const auto& plan : bound.plans) {
    binder.slots = remaining_slots.first(plan->slot_count);
    remaining_slots = remaining_slots.subspan(plan->slot_count);
    for (const auto& step : plan->steps)
      std::visit([&](const auto& each) { add_problems(binder, each, sequences, bound); }, step);
  }
  return bound;
}

}  // namespace qlx::ops
