// Creates execution plans, and checks that each step stays within its row.
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "core/function_names.h"
#include "torch/plan.h"
#include "torch/weight_ops.h"

namespace qlx::ops {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<PlanHandle, std::shared_ptr<ExecutionPlan>> plans;
  PlanHandle next_handle = 0;
};

// Never destroyed: at exit, torch may be gone before the tensors that remaining plans hold.
Registry& get_registry() {
  static auto* registry = new Registry;
  return *registry;
}

void require_columns(const ExecutionPlan& plan, int64_t first, int64_t count, int64_t stride = 1) {
  const auto is_inside = [&](int64_t value) { return value >= 0 && value < plan.width; };
  const bool fits = count > 0 && count <= plan.width && stride >= -plan.width && stride <= plan.width &&
                    is_inside(first) && is_inside(first + (count - 1) * stride);
  QLX_REQUIRE(fits, "a step uses ", count, " columns from ", first, " with stride ", stride,
              "; accepted: at least one, all below ", plan.width);
}

void require_index(const char* name, int64_t index, int64_t low, int64_t end) {
  QLX_REQUIRE(index >= low && index < end, name, " is ", index, "; accepted: ", low, " to ", end - 1);
}

Function parse_listed_function(const std::vector<std::string>& names, const std::vector<double>& arguments, size_t i) {
  QLX_REQUIRE(i < names.size() && arguments.size() == 2 * names.size(), "function_names and function_arguments have ",
              names.size(), " and ", arguments.size(), " entries; accepted: one and two for each instruction or layer");
  return parse_function("function", names[i], arguments[2 * i], arguments[2 * i + 1]);
}

Tensor share_optional(const Tensor& tensor) { return tensor ? tensor.share() : Tensor(); }

template <class T>
Tensor upload(const Call& call, const std::vector<T>& values) {
  const Dims shape{static_cast<int64_t>(values.size() * sizeof(T))};
  Tensor on_host = Tensor::empty(shape, ScalarType::of(DType::U8), {aoti_torch_device_type_cpu(), -1});
  if (!values.empty()) std::memcpy(on_host.output_data(), values.data(), shape[0]);
  Tensor on_device = call.empty(shape, DType::U8);
  on_device.copy_from(on_host);
  return on_device;
}

std::vector<Segment> parse_segments(const ExecutionPlan& plan, const Dims& fields) {
  std::vector<Segment> segments;
  for (size_t i = 0; i + 6 <= fields.size(); i += 6) {
    const auto get = [&](size_t field) { return static_cast<int32_t>(fields[i + field]); };
    const Segment& s = segments.emplace_back(Segment{get(0), get(1), get(2), get(3), get(4), get(5)});
    require_columns(plan, s.target, s.count);
    require_columns(plan, s.left, s.count, s.left_stride);
    require_columns(plan, s.right, s.count, s.right_stride);
  }
  return segments;
}

void add_instruction(const ExecutionPlan& plan, const RowInstruction& in, const std::vector<Segment>& segments,
                     RowProgramStep& step) {
  if (in.operation >= RowOperation::Copy) {
    require_index("the first segment", in.source, 0, std::ssize(segments));
    require_index("the segment count", in.count, 0, std::ssize(segments) - in.source + 1);
    for (int32_t i = 0; i < in.count; ++i) step.element_count += segments[in.source + i].count;
    return;
  }
  using enum RowOperation;
  const int64_t count = in.count, matrix_size = count * in.group_size;
  const bool reads_group = in.operation == Product || in.operation == TopK;
  const int64_t source_count = reads_group ? in.group_size : in.operation == Mean ? matrix_size : count;
  if (in.operation != Store) require_columns(plan, in.target, in.operation == TopK ? 2 * count : count);
  if (in.operation != Load) require_columns(plan, in.source, source_count);
  if (in.operation == TopK) require_index("the count of largest values", count, 1, source_count + 1);
  step.element_count += reads_group ? matrix_size : count;
  if (in.operation != Load && in.operation != Store && in.operation != Product) return;
  require_index("the tensor index", in.tensor, 0, std::ssize(step.operands));
  RowProgramStep::Operand& operand = step.operands[in.tensor];
  QLX_REQUIRE(in.operation != Product || operand.weight, "a product's tensor is a slot; accepted: a weight");
  operand.size = maximum(operand.size, in.operation == Product ? matrix_size : count);
  operand.is_written |= in.operation == Store;
}

}  // namespace

PlanHandle create_plan(Call& call, const Tensor&, int64_t width, int64_t slot_count) {
  require_index("width", width, 1, INT32_MAX);
  require_index("slot_count", slot_count, 0, INT32_MAX);
  Registry& registry = get_registry();
  const std::lock_guard lock(registry.mutex);
  registry.plans[registry.next_handle] = std::make_shared<ExecutionPlan>(ExecutionPlan{call.device, width, slot_count});
  return registry.next_handle++;
}

void destroy_plan(Call&, const Tensor&, PlanHandle handle) {
  Registry& registry = get_registry();
  std::unique_lock lock(registry.mutex);
  const auto removed = registry.plans.extract(handle);
  lock.unlock();  // releasing a tensor may wait for the GIL
}

std::shared_ptr<ExecutionPlan> find_plan(const Call& call, PlanHandle handle) {
  Registry& registry = get_registry();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.plans.find(handle);
  QLX_REQUIRE(found != registry.plans.end() && found->second->device == call.device, "handle is ", handle,
              "; accepted: that of a plan on device ", call.device);
  return found->second;
}

void add_row_program(Call& call, const Tensor&, PlanHandle handle, const Dims& instruction_fields,
                     const std::vector<std::string>& function_names, const std::vector<double>& function_arguments,
                     const Dims& segment_fields, const std::vector<OptionalTensor>& weights, const Dims& slots) {
  const std::shared_ptr<ExecutionPlan> plan = find_plan(call, handle);
  QLX_REQUIRE(weights.size() == slots.size() && slots.size() <= kMaxRowProgramTensors, "weights and slots have ",
              weights.size(), " and ", slots.size(), " entries; accepted: the same number, at most ",
              kMaxRowProgramTensors);
  RowProgramStep step;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!weights[i]) require_index("slot", slots[i], 0, plan->slot_count);
    step.operands.push_back({share_optional(weights[i]), slots[i]});
  }
  const std::vector<Segment> segments = parse_segments(*plan, segment_fields);
  std::vector<RowInstruction> instructions;
  for (size_t i = 0; i + 6 <= instruction_fields.size(); i += 6) {
    const auto get = [&](size_t field) { return static_cast<int32_t>(instruction_fields[i + field]); };
    require_index("operation", get(0), 0, static_cast<int64_t>(RowOperation::Count));
    instructions.push_back({static_cast<RowOperation>(get(0)), get(1), get(2), get(3), get(4), get(5),
                            parse_listed_function(function_names, function_arguments, i / 6)});
    add_instruction(*plan, instructions.back(), segments, step);
  }
  step.instructions = upload(call, instructions);
  step.segments = upload(call, segments);
  step.instruction_count = std::ssize(instructions);
  plan->steps.emplace_back(std::move(step));
}

void add_linear(Call& call, const Tensor&, PlanHandle handle, int64_t source, int64_t in_features, int64_t input_flags,
                const OptionalTensor& input_factors, const std::vector<Tensor>& packed, const Dims& format,
                const Dims& out_features, const std::vector<OptionalTensor>& bias,
                const std::vector<OptionalTensor>& row_sums, const Dims& targets,
                const std::vector<std::string>& function_names, const std::vector<double>& function_arguments,
                bool gated) {
  const std::shared_ptr<ExecutionPlan> plan = find_plan(call, handle);
  const size_t count = packed.size();
  QLX_REQUIRE(count > 0 && format.size() == count && out_features.size() == count && bias.size() == count &&
                  row_sums.size() == count && targets.size() == count,
              "packed has ", count, " entries; accepted: at least one, and as many in each other list");
  QLX_REQUIRE(!gated || (count == 2 && out_features[0] == out_features[1]),
              "gated is set; accepted with it: two weights with equal out_features");
  require_columns(*plan, source, in_features);
  LinearStep step{source, in_features, input_flags, share_optional(input_factors), {}, gated};
  for (size_t i = 0; i < count; ++i) {
    require_columns(*plan, targets[i], out_features[i]);
    QLX_REQUIRE(format[i] == format[0] && bool(row_sums[i]) == bool(row_sums[0]), "layer ", i,
                " has another format or centering than layer 0; accepted: layers that quantize their input alike");
    step.layers.push_back({packed[i].share(), share_optional(bias[i]), share_optional(row_sums[i]), format[i],
                           out_features[i], targets[i], parse_listed_function(function_names, function_arguments, i),
                           read_packed_layer(call, {packed[i], format[i], out_features[i], in_features},
                                             Stacking::Single, bias[i], row_sums[i])});
  }
  plan->steps.emplace_back(std::move(step));
}

void add_experts(Call& call, const Tensor&, PlanHandle handle, int64_t first_slot, const Tensor& packed, int64_t format,
                 int64_t out_features, int64_t in_features, int64_t input_flags, const OptionalTensor& bias,
                 const OptionalTensor& row_sums, const OptionalTensor& input_factors) {
  const std::shared_ptr<ExecutionPlan> plan = find_plan(call, handle);
  require_index("first_slot", first_slot, 0, plan->slot_count - 2);
  require_index("in_features", in_features, 1, INT32_MAX);
  require_index("out_features", out_features, 1, INT32_MAX);
  plan->steps.emplace_back(ExpertStep{first_slot, format, out_features, in_features, input_flags,
                                      share_optional(input_factors), packed.share(), share_optional(bias),
                                      share_optional(row_sums)});
}

void add_attention(Call& call, const Tensor&, PlanHandle handle, int64_t query, int64_t key, int64_t value,
                   int64_t target, int64_t head_count, int64_t key_head_count, int64_t depth, int64_t value_depth,
                   double scale, double soft_cap, bool is_causal, const OptionalTensor& sinks, int64_t bias_slot,
                   int64_t mask_slot, int64_t cache_slot) {
  const std::shared_ptr<ExecutionPlan> plan = find_plan(call, handle);
  require_index("depth", depth, 1, kMaxHeadDepth + 1);
  require_index("value_depth", value_depth, 1, kMaxHeadDepth + 1);
  require_index("head_count", head_count, 1, plan->width + 1);
  QLX_REQUIRE(key_head_count > 0 && head_count % key_head_count == 0, "key_head_count is ", key_head_count,
              "; accepted: a divisor of head_count, ", head_count);
  require_columns(*plan, query, head_count * depth);
  if (key != -1 || value != -1 || cache_slot < 0) {
    require_columns(*plan, key, key_head_count * depth);
    require_columns(*plan, value, key_head_count * value_depth);
  }
  require_columns(*plan, target, head_count * value_depth);
  require_index("bias_slot", bias_slot, -1, plan->slot_count);
  require_index("mask_slot", mask_slot, -1, plan->slot_count);
  require_index("cache_slot", cache_slot, -1, maximum<int64_t>(plan->slot_count - 1, 0));
  const AttentionProblem problem{.head_count = head_count,
                                 .key_head_count = key_head_count,
                                 .depth = depth,
                                 .value_depth = value_depth,
                                 .is_causal = is_causal,
                                 .scale = static_cast<float>(require_finite("scale", scale)),
                                 .soft_cap = static_cast<float>(require_finite("soft_cap", soft_cap))};
  plan->steps.emplace_back(
      AttentionStep{problem, query, key, value, target, bias_slot, mask_slot, cache_slot, share_optional(sinks)});
}

}  // namespace qlx::ops
