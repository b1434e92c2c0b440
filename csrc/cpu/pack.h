// Reads single rows of a weight in Layout::Panels.
#pragma once

#include "core/problems.h"

namespace qlx::cpu {

class PanelReader {
 public:
  explicit PanelReader(const Weight& weight) : weight_(weight), offsets_(get_packed_offsets(weight)) {}

  // Writes the row as the portable `values` tensor holds it, padded to get_padded_depth() values.
  void read_values(int64_t expert, int64_t channel, uint8_t* to) const;

  // One element per group.
  StridedOperand get_scales(int64_t expert, int64_t channel) const;
  StridedOperand get_zero_points(int64_t expert, int64_t channel) const;

 private:
  const Weight& weight_;
  const PackedOffsets offsets_;
};

}  // namespace qlx::cpu
