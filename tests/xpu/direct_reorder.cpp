// oneDNN's own reorder with every attribute, for the tests to compare with.
#include <oneapi/dnnl/dnnl_sycl.hpp>

extern "C" sycl::queue* get_fake_device_queue();

struct Operand {
  void *data, *scales, *zero_point;  // a scale for each row, or one for the destination; the zero point may be null
  int64_t type, row_stride, column_stride;
};

extern "C" void direct_reorder(int64_t row_count, int64_t column_count, const Operand* src, const Operand* dst,
                               float sum_scale) {
  using dnnl::memory;
  sycl::queue& queue = *get_fake_device_queue();
  const dnnl::engine engine = dnnl::sycl_interop::make_engine(queue.get_device(), queue.get_context());
  dnnl::stream stream = dnnl::sycl_interop::make_stream(engine, queue);
  dnnl::primitive_attr attributes;
  std::unordered_map<int, memory> arguments;
  for (auto [id, operand] : {std::pair(DNNL_ARG_SRC, src), std::pair(DNNL_ARG_DST, dst)}) {
    const memory::desc layout({row_count, column_count}, memory::data_type(operand->type),
                              memory::dims{operand->row_stride, operand->column_stride});
    const auto make_array = [&](int64_t count, memory::data_type type, void* data) {
      return memory({{count}, type, memory::format_tag::a}, engine, data);
    };
    arguments[id] = memory(layout, engine, operand->data);
    attributes.set_scales_mask(id, operand == src);
    arguments[DNNL_ARG_ATTR_SCALES | id] =
        make_array(operand == src ? row_count : 1, memory::data_type::f32, operand->scales);
    if (!operand->zero_point) continue;
    attributes.set_zero_points_mask(id, 0);
    arguments[DNNL_ARG_ATTR_ZERO_POINTS | id] = make_array(1, memory::data_type::s32, operand->zero_point);
  }
  dnnl::post_ops sum;
  if (sum_scale != 0) sum.append_sum(sum_scale);
  attributes.set_post_ops(sum);
  dnnl::reorder(arguments[DNNL_ARG_SRC], arguments[DNNL_ARG_DST], attributes).execute(stream, arguments);
  stream.wait();
}
