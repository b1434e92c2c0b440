// The CPU back end: one kernel on one set of threads. Each method has a source file of its own.
#pragma once

#include "core/backend.h"
#include "cpu/kernel_table.h"
#include "cpu/threads.h"

namespace qlx::cpu {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernel& kernel, Threads threads) : kernel_(kernel), threads_(threads) {}

  void pack(const Weight& plain, int8_t* packed, int64_t bytes) override;
  void unpack(const Weight& packed, int8_t* rows) override;
  void run(const LinearProblem&) override;
  void run(const PackingProblem&) override;
  void run(const EmbeddingProblem&) override;
  void run(const RowQuantizationProblem&) override;
  void run(const ElementwiseProblem&) override;
  void run(const PermutationProblem&) override;
  void run(const MicroscalingProblem&) override;
  void run(const AttentionProblem&);
  void run(const RowProgramProblem&);

 private:
  void run_unpacked(const LinearProblem&);
  void run_experts(const LinearProblem&);

  const Kernel& kernel_;
  const Threads threads_;
};

}  // namespace qlx::cpu
