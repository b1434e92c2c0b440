add_executable(native_tests formats_test.cpp linear_test.cpp loops_test.cpp main.cpp plan_test.cpp)
target_link_libraries(native_tests PRIVATE qlx_cpu)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(kernels amx.cpp avx2.cpp avx2_grouped.cpp avx512_vnni.cpp avx_vnni.cpp)
  list(TRANSFORM kernels PREPEND "${PROJECT_SOURCE_DIR}/csrc/cpu/kernels/")
  add_library(emulated_kernels OBJECT ${kernels})
  target_include_directories(emulated_kernels SYSTEM PRIVATE "${QLX_SIMDE_DIR}" .)
  target_compile_definitions(emulated_kernels PRIVATE QLX_EMULATED_INTRINSICS=<emulated_intrinsics.h>)
  # Unoptimized code is not unrolled, and SIMDe's sums wrap as the instructions do.
  target_compile_options(emulated_kernels PRIVATE -Og -fwrapv -fno-sanitize=all $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
  target_link_libraries(native_tests PRIVATE emulated_kernels)
endif()
