add_library(fake_device MODULE fake_device.cpp direct_matmul.cpp direct_reorder.cpp)
target_include_directories(fake_device SYSTEM PRIVATE ${QLX_DNNL_INCLUDE} "${QLX_TORCH_DIR}/include")
target_compile_options(fake_device PRIVATE -O1)
target_link_libraries(fake_device PRIVATE oneapi "${QLX_TORCH_DIR}/lib/libtorch_cpu.so" "${QLX_TORCH_DIR}/lib/libc10.so")
set_target_properties(fake_device PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" CXX_VISIBILITY_PRESET default
                                          BUILD_WITH_INSTALL_RPATH ON)
