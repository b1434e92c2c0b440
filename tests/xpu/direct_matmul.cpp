// The baseline for the back end's host cost: executing a ready oneDNN primitive, and nothing else.
#include <chrono>
#include <oneapi/dnnl/dnnl_sycl.hpp>

extern "C" sycl::queue* get_fake_device_queue();

// uint8 by int8 with scales, a zero point and a bias, into float32. Returns the mean seconds per call.
extern "C" double time_direct_matmul(int64_t rows, int64_t depth, int64_t channels, int calls) {
  using dnnl::memory;
  using enum memory::data_type;
  sycl::queue& queue = *get_fake_device_queue();
  static const dnnl::engine engine = dnnl::sycl_interop::make_engine(queue.get_device(), queue.get_context());
  static dnnl::stream stream = dnnl::sycl_interop::make_stream(engine, queue);
  const auto operand = [&](memory::dims sizes, memory::data_type type, memory::dims strides) {
    const memory::desc layout(sizes, type, strides);
    return memory(layout, engine, sycl::aligned_alloc_host(512, layout.get_size(), queue));
  };
  static const std::unordered_map<int, memory> arguments{
      {DNNL_ARG_SRC, operand({rows, depth}, u8, {depth, 1})},
      {DNNL_ARG_WEIGHTS, operand({depth, channels}, s8, {1, depth | 64})},
      {DNNL_ARG_BIAS, operand({1, channels}, f32, {channels, 1})},
      {DNNL_ARG_DST, operand({rows, channels}, f32, {channels, 1})},
      {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, operand({channels}, f32, {1})},
      {DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC, memory(memory::desc::host_scalar(f32), 0.1f)},
      {DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_SRC, memory(memory::desc::host_scalar(s32), 3)},
  };
  dnnl::primitive_attr attributes;
  attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 2);
  attributes.set_host_scale(DNNL_ARG_SRC, f32);
  attributes.set_host_zero_point(DNNL_ARG_SRC, s32);
  const auto layout = [](int id) { return arguments.at(id).get_desc(); };
  static const dnnl::matmul matmul({engine, layout(DNNL_ARG_SRC), layout(DNNL_ARG_WEIGHTS), layout(DNNL_ARG_BIAS),
                                    layout(DNNL_ARG_DST), attributes});

  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) matmul.execute(stream, arguments);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}
