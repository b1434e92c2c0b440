// One work-item's part of a permutation or of microscaling.
#pragma once

#include "core/microscaling.h"
#include "sycl/device/chunks.h"

namespace qlx::xpu {

// Indices are never read back to the host, so one that is out of range gives a row of zeros.
template <class Word>
QLX_INLINE void permute_word(const PermutationProblem& p) {
  const int64_t row = get_item<2>().get_global_id(0), offset = get_item<2>().get_global_id(1) * sizeof(Word);
  if (row >= p.row_count || offset >= p.row_bytes) return;
  const int64_t src_row = read_index(p.indices, row);
  Word word = 0;
  if (src_row >= 0 && src_row < p.row_count)
    word = *reinterpret_cast<const Word*>(p.src + src_row * p.src_row_stride + offset);
  *reinterpret_cast<Word*>(p.dst + row * p.row_bytes + offset) = word;
}

QLX_INLINE void permute(const PermutationArguments& p) {
  if (p.word_bytes == 16) return permute_word<Vector<uint32_t, 4>>(p.problem);
  if (p.word_bytes == 4) return permute_word<uint32_t>(p.problem);
  permute_word<uint8_t>(p.problem);
}

// Adjacent work-items hold the chunks of one block.
template <class Format>
QLX_INLINE void microscale_chunk(const MicroscalingProblem& p) {
  constexpr int kPerByte = kValuesPerByte<Format>, kByteCount = kChunkSize / kPerByte;
  const int64_t first = get_item().get_global_id(0) * kChunkSize, block = first / kMxBlock;
  const bool exists = block < p.block_count;
  const Span wide{p.wide, p.wide_dtype, first, 1, exists ? kChunkSize : 0};
  const Span narrow{p.narrow, DType::U8, first / kPerByte, 1, exists ? kByteCount : 0};
  Vector<uint32_t, kByteCount> bytes;
  Chunk values;
  float byte_values[kPerByte];
  if (p.to_narrow) {
    values = load(wide);
    const int32_t scale_code = compute_mx_scale_code<Format>(get_block_max_magnitude_bits(values, kMxBlock));
    if (exists && first % kMxBlock == 0) p.scales[block] = scale_code;
    values *= decode_mx_inverse_scale(scale_code);
    QLX_FOR_EACH(i, kByteCount) {
      QLX_FOR_EACH(v, kPerByte) byte_values[v] = values[i * kPerByte + v];
      bytes[i] = encode_mx_byte<Format>(byte_values);
    }
    store_bits<kByteCount>(narrow, bytes);
  } else if (exists) {
    bytes = load_bits<kByteCount>(narrow);
    QLX_FOR_EACH(i, kByteCount) {
      decode_mx_byte<Format>(bytes[i], byte_values);
      QLX_FOR_EACH(v, kPerByte) values[i * kPerByte + v] = byte_values[v];
    }
    store(wide, values * decode_mx_scale(p.scales[block]));
  }
}

}  // namespace qlx::xpu
