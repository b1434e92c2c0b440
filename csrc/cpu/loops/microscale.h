// Microscaling over a range of blocks, one buffer at a time.
#pragma once

#include "core/microscaling.h"
#include "cpu/loops/arrays.h"

namespace qlx::cpu {
namespace {

template <class F>
void narrow_blocks(const MicroscalingProblem& p, int64_t first, int64_t block_count, float* buffer) {
  const int64_t count = block_count * kMxBlock;
  const float* x = view_as_floats(advance(p.wide, p.wide_dtype, first * kMxBlock), p.wide_dtype, 1, count, buffer);
  for (int64_t b = 0; b < block_count; ++b) {
    const int32_t code = compute_mx_scale_code<F>(find_max_magnitude(x + b * kMxBlock, kMxBlock));
    p.scales[first + b] = static_cast<uint8_t>(code);
    const float inverse_scale = decode_mx_inverse_scale(code);
    QLX_IVDEP
    for (int64_t i = 0; i < kMxBlock; ++i) buffer[b * kMxBlock + i] = x[b * kMxBlock + i] * inverse_scale;
  }
  uint8_t* __restrict to = p.narrow + first * kMxBlock / kValuesPerByte<F>;
  for (int64_t i = 0; i < count / kValuesPerByte<F>; ++i) to[i] = encode_mx_byte<F>(buffer + i * kValuesPerByte<F>);
}

template <class F>
void widen_blocks(const MicroscalingProblem& p, int64_t first, int64_t block_count, float* buffer) {
  const int64_t count = block_count * kMxBlock;
  void* wide = advance(p.wide, p.wide_dtype, first * kMxBlock);
  float* to = p.wide_dtype == DType::F32 ? static_cast<float*>(wide) : buffer;
  const uint8_t* __restrict from = p.narrow + first * kMxBlock / kValuesPerByte<F>;
  for (int64_t i = 0; i < count / kValuesPerByte<F>; ++i) decode_mx_byte<F>(from[i], buffer + i * kValuesPerByte<F>);
  for (int64_t b = 0; b < block_count; ++b) {
    const float scale = decode_mx_scale(p.scales[first + b]);
    QLX_IVDEP
    for (int64_t i = 0; i < kMxBlock; ++i) to[b * kMxBlock + i] = buffer[b * kMxBlock + i] * scale;
  }
  if (to == buffer) encode(buffer, count, wide, p.wide_dtype, 1.f, {});
}

void run_microscaling(const MicroscalingProblem& p, int64_t begin, int64_t end) {
  constexpr int64_t kBufferBlocks = 16;
  alignas(64) float buffer[kBufferBlocks * kMxBlock];
  visit_mx_format(p.narrow_dtype, [&](auto format) {
    using F = decltype(format);
    for (int64_t b = begin; b < end; b += kBufferBlocks)
      (p.to_narrow ? narrow_blocks<F> : widen_blocks<F>)(p, b, minimum(kBufferBlocks, end - b), buffer);
  });
}

}  // namespace
}  // namespace qlx::cpu
