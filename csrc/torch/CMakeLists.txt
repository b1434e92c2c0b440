add_library(qlx_ops STATIC call.cpp elementwise_builder.cpp elementwise_ops.cpp format_code.cpp linear_ops.cpp
                           linear_problem.cpp microscaling_ops.cpp packing_ops.cpp permutation_op.cpp prepack_ops.cpp
                           plan_binding.cpp plan_builder.cpp strides.cpp tensor.cpp weight_ops.cpp ../core/function_names.cpp)
target_include_directories(qlx_ops SYSTEM PUBLIC "${QLX_TORCH_DIR}/include")
target_compile_definitions(qlx_ops PUBLIC TORCH_TARGET_VERSION=0x020f000000000000)
target_link_libraries(qlx_ops PUBLIC qlx_platform "${QLX_TORCH_DIR}/lib/libtorch_cpu.so")

# torch is imported first, so the libraries need no path to it.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

add_library(qlinear_cpu MODULE attention_op.cpp change_counter.cpp cpu_dispatch.cpp schemas.cpp)
target_link_libraries(qlinear_cpu PRIVATE qlx_ops qlx_cpu)

if(QLX_ONEAPI_DIRS)
  add_library(qlinear_xpu MODULE xpu_dispatch.cpp)
  # oneDNN's headers come first: torch ships its own under the same names.
  target_link_libraries(qlinear_xpu PRIVATE qlx_sycl qlx_ops)
  target_include_directories(qlinear_xpu SYSTEM BEFORE PRIVATE ${QLX_DNNL_INCLUDE})
endif()
