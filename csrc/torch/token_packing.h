// Restricts the problems of a padded batch to its real tokens, whose rows are packed together.
#pragma once

#include "torch/plan.h"

namespace qlx::ops {

// Tokens [begin, begin + length) of one sequence, whose rows start at `first_row`.
struct Sequence {
  int64_t batch, begin, length, first_row;
};

inline std::vector<Sequence> parse_token_ranges(const Dims& ranges, Sizes row_sizes) {
  QLX_REQUIRE(ranges.empty() || std::ssize(ranges) == 2 * row_sizes[0], "token_ranges has ", ranges.size(),
              " entries; accepted: none, or two for each of ", row_sizes[0], " sequences");
  std::vector<Sequence> sequences;
  for (int64_t batch = 0, first_row = 0; 2 * batch < std::ssize(ranges); ++batch) {
    const int64_t begin = ranges[2 * batch], end = ranges[2 * batch + 1];
    QLX_REQUIRE(begin >= 0 && begin < end && end <= row_sizes[1], "token_ranges has [", begin, ", ", end,
                "); accepted: a range within [0, ", row_sizes[1], ") that is not empty");
    sequences.push_back({batch, begin, end - begin, first_row});
    first_row += end - begin;
  }
  return sequences;
}

inline void add_packed_problems(LinearProblem p, std::span<const Sequence> sequences, BoundPlans& bound) {
  p.input.row_count = sequences.back().first_row + sequences.back().length;
  bound.problems.push_back(p);
}

inline void add_packed_problems(const RowProgramProblem& padded, std::span<const Sequence> sequences,
                                BoundPlans& bound) {
  for (const Sequence& s : sequences) {
    RowProgramProblem p = padded;
    p.rows += s.first_row * p.row_stride;
    p.batch_size = 1;
    p.token_count = s.length;
    for (TokenTensor& tensor : p.tensors) tensor.data = tensor.data ? get_address(tensor, s.batch, s.begin) : nullptr;
    bound.problems.push_back(p);
  }
}

inline void add_packed_problems(const AttentionProblem& padded, std::span<const Sequence> sequences,
                                BoundPlans& bound) {
  for (const Sequence& s : sequences) {
    AttentionProblem p = padded;
    p.batch_size = 1;
    p.query_count = p.key_count = s.length;
    for (HeadTensor* rows : {&p.query, &p.key, &p.value, &p.out}) rows->data = get_address(*rows, 0, 0, s.first_row);
    for (AttentionMask* mask : {&p.bias, &p.mask}) {
      if (mask->data)
        mask->data = advance(get_address(*mask, s.batch, 0, s.begin), mask->dtype, s.begin * mask->key_stride);
    }
    bound.problems.push_back(p);
  }
}

}  // namespace qlx::ops
