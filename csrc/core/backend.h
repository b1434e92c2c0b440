// What a device has to implement.
#pragma once

#include "core/problems.h"

namespace qlx {

class Backend {
 public:
  virtual ~Backend() = default;

  // Fills all `bytes` of the device's own layout from a plain per-channel int8 or fp8 weight, without scales.
  virtual void pack(const Weight& plain, int8_t* packed, int64_t bytes) = 0;
  // Into a contiguous [N, K].
  virtual void unpack(const Weight& packed, int8_t* rows) = 0;

  virtual void run(const LinearProblem&) = 0;
  virtual void run(const PackingProblem&) = 0;
  virtual void run(const EmbeddingProblem&) = 0;
  virtual void run(const RowQuantizationProblem&) = 0;
  virtual void run(const ElementwiseProblem&) = 0;
  virtual void run(const PermutationProblem&) = 0;
  virtual void run(const MicroscalingProblem&) = 0;
};

}  // namespace qlx
