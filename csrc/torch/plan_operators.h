// The operators that build and run execution plans. They are internal, and are never traced.
#pragma once

#include "torch/operators.h"
#include "torch/plan.h"

namespace qlx::ops {

inline void define_plan_operators(Library& library) {
  library.def("create(Tensor anchor, int width, int slot_count) -> int");
  library.def("destroy(Tensor anchor, int handle) -> ()");
  library.def(
      "add_row_program(Tensor anchor, int handle, int[] instructions, str[] function_names, "
      "float[] function_arguments, int[] segments, Tensor?[] weights, int[] slots) -> ()");
  library.def(
      "add_linear(Tensor anchor, int handle, int source, int in_features, int input_flags, Tensor? input_factors, "
      "Tensor[] packed, int[] format, int[] out_features, Tensor?[] bias, Tensor?[] row_sums, int[] targets, "
      "str[] function_names, float[] function_arguments, bool gated) -> ()");
  library.def(
      "add_experts(Tensor anchor, int handle, int first_slot, Tensor packed, int format, int out_features, "
      "int in_features, int input_flags, Tensor? bias, Tensor? row_sums, Tensor? input_factors) -> ()");
  library.def(
      "add_attention(Tensor anchor, int handle, int query, int key, int value, int target, int head_count, "
      "int key_head_count, int depth, int value_depth, float scale, float soft_cap, bool is_causal, Tensor? sinks, "
      "int bias_slot, int mask_slot, int cache_slot) -> ()");
  library.def("run(Tensor rows, int[] handles, Tensor[] tensors, int[] slots, int[] token_ranges) -> ()");
}

// `Run` takes the arguments of bind_plans().
template <class Scope, auto Run>
void register_plan_operators(Library& library) {
  library.impl("create", boxed_on<Scope, create_plan>);
  library.impl("destroy", boxed_on<Scope, destroy_plan>);
  library.impl("add_row_program", boxed_on<Scope, add_row_program>);
  library.impl("add_linear", boxed_on<Scope, add_linear>);
  library.impl("add_experts", boxed_on<Scope, add_experts>);
  library.impl("add_attention", boxed_on<Scope, add_attention>);
  library.impl("run", boxed_on<Scope, Run>);
}

template <class BackendType>
void run_problems(BackendType& backend, const BoundPlans& bound) {
  for (const auto& problem : bound.problems) std::visit([&](const auto& each) { backend.run(each); }, problem);
}

}  // namespace qlx::ops
