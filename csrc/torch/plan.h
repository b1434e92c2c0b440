// An execution plan: steps over a float32 matrix with one row per token. Python builds it once and runs it often.
//
// A step names a tensor either directly (a weight, which the plan keeps alive) or by a slot, which each run fills.
// Addresses are read in each run, since a parameter may have been given other memory.
#pragma once

#include <memory>
#include <variant>

#include "core/attention_problem.h"
#include "core/row_program.h"
#include "torch/call.h"

namespace qlx::ops {

struct RowProgramStep {
  struct Operand {
    Tensor weight;
    int64_t slot = -1, size = 0;
    bool is_written = false;
  };
  Tensor instructions, segments;  // as bytes on the plan's device
  int64_t instruction_count = 0, element_count = 0;
  std::vector<Operand> operands;
};

struct LinearStep {
  struct Weights {
    Tensor packed, bias, row_sums;
    int64_t format, out_features, target;
    Function post_op;
    Layer layer;  // as it was read when the step was added
  };
  int64_t source, in_features, input_flags;
  Tensor input_factors;
  std::vector<Weights> layers;
  bool is_gated;
};

// Its operands have several rows per token, so they are float32 tensors of their own, in three consecutive slots:
// the input, the expert indices and the output.
struct ExpertStep {
  int64_t first_slot, format, out_features, in_features, input_flags;
  Tensor input_factors, packed, bias, row_sums;
};

struct AttentionStep {
  AttentionProblem problem;                  // has the sizes that do not change between runs
  int64_t query, key, value, target;         // `key` and `value` are -1 if the cache holds all positions already
  int64_t bias_slot, mask_slot, cache_slot;  // or -1; the values are in the slot after the keys
  Tensor sinks;
};

struct ExecutionPlan {
  Device device;
  int64_t width, slot_count;
  std::vector<std::variant<RowProgramStep, LinearStep, ExpertStep, AttentionStep>> steps;
};

// Checked problems, in order, with the memory that they point to.
struct BoundPlans {
  std::vector<std::variant<RowProgramProblem, LinearProblem, AttentionProblem>> problems;
  std::vector<Layer> layers;
  std::vector<std::shared_ptr<ExecutionPlan>> plans;
};

using PlanHandle = int64_t;

// `anchor` is any tensor on the plan's device, by which the dispatcher finds the back end.
PlanHandle create_plan(Call& call, const Tensor& anchor, int64_t width, int64_t slot_count);
void destroy_plan(Call& call, const Tensor& anchor, PlanHandle handle);
std::shared_ptr<ExecutionPlan> find_plan(const Call& call, PlanHandle handle);

// `instructions` has six integers for each RowInstruction, and `segments` six for each Segment.
void add_row_program(Call& call, const Tensor& anchor, PlanHandle handle, const Dims& instructions,
                     const std::vector<std::string>& function_names, const std::vector<double>& function_arguments,
                     const Dims& segments, const std::vector<OptionalTensor>& weights, const Dims& slots);

void add_linear(Call& call, const Tensor& anchor, PlanHandle handle, int64_t source, int64_t in_features,
                int64_t input_flags, const OptionalTensor& input_factors, const std::vector<Tensor>& packed,
                const Dims& format, const Dims& out_features, const std::vector<OptionalTensor>& bias,
                const std::vector<OptionalTensor>& row_sums, const Dims& targets,
                const std::vector<std::string>& function_names, const std::vector<double>& function_arguments,
                bool gated);

void add_experts(Call& call, const Tensor& anchor, PlanHandle handle, int64_t first_slot, const Tensor& packed,
                 int64_t format, int64_t out_features, int64_t in_features, int64_t input_flags,
                 const OptionalTensor& bias, const OptionalTensor& row_sums, const OptionalTensor& input_factors);

void add_attention(Call& call, const Tensor& anchor, PlanHandle handle, int64_t query, int64_t key, int64_t value,
                   int64_t target, int64_t head_count, int64_t key_head_count, int64_t depth, int64_t value_depth,
                   double scale, double soft_cap, bool is_causal, const OptionalTensor& sinks, int64_t bias_slot,
                   int64_t mask_slot, int64_t cache_slot);

// `rows` is [batch, token, width]. `slots` has, for each slot of each plan, an index into `tensors` or -1.
// `token_ranges` is empty, or has a begin and an end for each sequence. Only those tokens are then computed, and they
// are packed at the start of `rows`.
BoundPlans bind_plans(Call& call, const Tensor& rows, const Dims& handles, const std::vector<Tensor>& tensors,
                      const Dims& slots, const Dims& token_ranges);

}  // namespace qlx::ops
