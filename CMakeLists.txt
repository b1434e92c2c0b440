cmake_minimum_required(VERSION 3.24)
project(torch_qlinear_xpu CXX)

set(QLX_TORCH_DIR "" CACHE PATH "The torch package to build the operators against; empty builds none")
set(QLX_ONEAPI_DIRS "" CACHE STRING "Prefixes that hold oneDNN and the SYCL runtime; empty builds no XPU back end")
set(QLX_OUTPUT_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where the shared libraries go")
set(QLX_SIMDE_DIR "" CACHE PATH "The directory that holds simde/, with which the tests emulate x86 kernels")
option(QLX_TESTS "Build the C++ tests" OFF)
option(QLX_FAKE_DEVICE "Build the fake XPU device for the tests" OFF)

set(minimum_version_GNU 12)
set(minimum_version_Clang 19)
set(minimum_version "${minimum_version_${CMAKE_CXX_COMPILER_ID}}")
if(NOT minimum_version OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS minimum_version)
  message(FATAL_ERROR "torch-qlinear-xpu needs g++ ${minimum_version_GNU} or clang ${minimum_version_Clang} or later, and "
                      "found ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Install one, and set CXX to it.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${QLX_OUTPUT_DIR}")
include_directories(csrc)
# Results must not depend on where the compiler fuses or vectorizes, so only the errno and trap
# guarantees are given up.
add_compile_options(-O2 -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(QLX_LOOP_FLAGS -fschedule-insns -fsched-pressure)
else()
  # Conditions are combined with & on purpose, so that loops stay branch-free.
  add_compile_options(-Wno-bitwise-conditional-parentheses -Wno-bitwise-instead-of-logical)
endif()

add_subdirectory(csrc/platform)
add_subdirectory(csrc/cpu)

if(QLX_ONEAPI_DIRS)
  add_subdirectory(csrc/sycl)
endif()
if(QLX_TORCH_DIR)
  add_subdirectory(csrc/torch)
endif()
if(QLX_TESTS)
  add_subdirectory(tests/native)
endif()
if(QLX_FAKE_DEVICE)
  add_subdirectory(tests/xpu)
endif()
