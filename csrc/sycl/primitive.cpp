#include "sycl/primitive.h"

namespace qlx::xpu {

using dnnl::memory;

memory::data_type to_onednn_type(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return memory::data_type::f32;
    case DType::BF16:
      return memory::data_type::bf16;
    case DType::F16:
      return memory::data_type::f16;
    case DType::I8:
      return memory::data_type::s8;
    case DType::U8:
      return memory::data_type::u8;
    case DType::I32:
      return memory::data_type::s32;
    default:
      return memory::data_type::undef;
  }
}

bool is_reference(const dnnl::primitive_desc_base& description) {
  return std::string_view(description.impl_info_str()).find("ref") != std::string_view::npos;
}

bool runs_on_cpu(const dnnl::engine& engine) { return engine.get_kind() == dnnl::engine::kind::cpu; }

Primitive::Primitive(const dnnl::primitive_desc_base& description, std::vector<ArgumentDescription> arguments)
    : scratchpad_bytes(description.scratchpad_desc().get_size()),
      is_tuned(!is_reference(description)),
      primitive_(description.get()),
      runs_on_cpu_(runs_on_cpu(description.get_engine())) {
  if (scratchpad_bytes > 0) arguments.push_back({DNNL_ARG_SCRATCHPAD, kScratchpadIndex, description.scratchpad_desc()});
  for (const auto& [id, pointer_index, layout] : arguments) {
    const bool is_host_scalar = layout.get_format_kind() == memory::format_kind::host_scalar;
    const memory object =
        is_host_scalar ? memory(layout, int32_t{0}) : memory(layout, description.get_engine(), DNNL_MEMORY_NONE);
    slots_.push_back({pointer_index, object, is_host_scalar});
    arguments_.push_back({id, object.get()});
  }
}

void Primitive::execute(dnnl::stream& stream, std::span<const void* const> pointers, void* scratchpad) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    const void* pointer = slot.pointer_index == kScratchpadIndex ? scratchpad : pointers[slot.pointer_index];
    if (slot.is_host_scalar) {
      dnnl::error::wrap_c_api(dnnl_memory_set_host_scalar_value(slot.memory.get(), pointer),
                              "oneDNN rejected a host scalar");
    } else {
      slot.memory.set_data_handle(const_cast<void*>(pointer));
    }
  }
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), stream.get(), static_cast<int>(arguments_.size()), arguments_.data()),
      "oneDNN could not execute a primitive");
  // The GPU engine has read the memory objects by now. The CPU engine reads them later, from a host task.
  if (runs_on_cpu_) stream.wait();
}

}  // namespace qlx::xpu
