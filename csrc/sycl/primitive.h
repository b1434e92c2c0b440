// A oneDNN primitive with its memory objects, so that a warm call only replaces pointers.
#pragma once

#include <mutex>
#include <oneapi/dnnl/dnnl_sycl.hpp>
#include <span>

#include "core/dtype.h"

namespace qlx::xpu {

// `undef` if oneDNN has no such type.
dnnl::memory::data_type to_onednn_type(DType dtype);

// oneDNN selects a GPU kernel from the strides alone, and assumes that each operand starts on a cache line.
constexpr int64_t kAlignment = 64;
inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kAlignment == 0; }

bool is_reference(const dnnl::primitive_desc_base& description);
bool runs_on_cpu(const dnnl::engine& engine);

struct ArgumentDescription {
  int id;             // oneDNN's DNNL_ARG_*
  int pointer_index;  // into the `pointers` of Primitive::execute
  dnnl::memory::desc layout;
};

class Primitive {
 public:
  // Its attributes must request a user scratchpad, because oneDNN's own is not thread-safe.
  Primitive(const dnnl::primitive_desc_base& description, std::vector<ArgumentDescription> arguments);

  // The pointers address device memory, or host memory where the primitive takes a host scalar.
  void execute(dnnl::stream& stream, std::span<const void* const> pointers, void* scratchpad);

  const int64_t scratchpad_bytes;
  const bool is_tuned;

 private:
  static constexpr int kScratchpadIndex = -1;

  struct Slot {
    int pointer_index;
    dnnl::memory memory;
    bool is_host_scalar;
  };

  const dnnl::primitive primitive_;
  const bool runs_on_cpu_;
  std::vector<Slot> slots_;
  std::vector<dnnl_exec_arg_t> arguments_;
  std::mutex mutex_;
};

}  // namespace qlx::xpu
