find_path(QLX_SYCL_INCLUDE sycl/sycl.hpp PATHS ${QLX_ONEAPI_DIRS} PATH_SUFFIXES include NO_DEFAULT_PATH REQUIRED)
find_path(QLX_DNNL_INCLUDE oneapi/dnnl/dnnl.hpp PATHS ${QLX_ONEAPI_DIRS} PATH_SUFFIXES include NO_DEFAULT_PATH REQUIRED)
find_library(QLX_SYCL_LIBRARY sycl PATHS ${QLX_ONEAPI_DIRS} PATH_SUFFIXES lib NO_DEFAULT_PATH REQUIRED)
find_library(QLX_DNNL_LIBRARY dnnl PATHS ${QLX_ONEAPI_DIRS} PATH_SUFFIXES lib NO_DEFAULT_PATH REQUIRED)
find_library(QLX_OPENCL_CPU_DRIVER intelocl PATHS ${QLX_ONEAPI_DIRS} PATH_SUFFIXES lib NO_DEFAULT_PATH REQUIRED)

add_library(sycl_runtime INTERFACE)
target_include_directories(sycl_runtime SYSTEM INTERFACE ${QLX_SYCL_INCLUDE})
target_compile_definitions(sycl_runtime INTERFACE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
target_link_libraries(sycl_runtime INTERFACE ${QLX_SYCL_LIBRARY})

add_library(oneapi INTERFACE)
target_include_directories(oneapi SYSTEM INTERFACE ${QLX_DNNL_INCLUDE})
target_link_libraries(oneapi INTERFACE ${QLX_DNNL_LIBRARY} sycl_runtime)

list(TRANSFORM QLX_ONEAPI_DIRS APPEND /lib OUTPUT_VARIABLE library_path)
list(JOIN library_path : library_path)
add_executable(compile_kernels compile_kernels.cpp)
target_compile_options(compile_kernels PRIVATE -O0)
target_link_libraries(compile_kernels PRIVATE sycl_runtime)
target_link_options(compile_kernels PRIVATE "LINKER:-rpath-link,${library_path}")

# The SYCL compiler would search for the newest GCC, which may have no C++ headers; it gets the host compiler's.
set(standard_includes ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
list(FILTER standard_includes INCLUDE REGEX "/c\\+\\+/")
list(TRANSFORM standard_includes PREPEND -isystem)
file(GLOB device_sources CONFIGURE_DEPENDS device/* ../core/*.h)
add_custom_command(
  OUTPUT kernel_images.inc
  COMMAND ${CMAKE_COMMAND} -E env --unset=ONEAPI_DEVICE_SELECTOR "LD_LIBRARY_PATH=${library_path}"
          "OCL_ICD_FILENAMES=${QLX_OPENCL_CPU_DRIVER}" $<TARGET_FILE:compile_kernels>
          "${CMAKE_CURRENT_SOURCE_DIR}/device/kernels.cpp" "${CMAKE_CURRENT_BINARY_DIR}" "-I${PROJECT_SOURCE_DIR}/csrc"
          ${standard_includes} -std=c++20 -fno-fast-math -ffp-contract=off -fno-sycl-id-queries-fit-in-int
  DEPENDS compile_kernels ${device_sources}
  COMMENT "Compiling the SYCL kernels to SPIR-V"
  VERBATIM)

add_library(qlx_sycl STATIC backend.cpp device_state.cpp elementwise.cpp input.cpp kernels.cpp linear.cpp matmul.cpp
                            plans.cpp primitive.cpp reorder.cpp weights.cpp kernel_images.inc)
target_include_directories(qlx_sycl PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(qlx_sycl PUBLIC oneapi)
# One translation unit, because each would spend most of its compilation time on the SYCL headers.
set_target_properties(qlx_sycl PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
