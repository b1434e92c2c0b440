add_library(qlx_cpu STATIC attention.cpp chunks.cpp elementwise.cpp embedding.cpp experts.cpp kernel_table.cpp linear.cpp
                           linear_steps.cpp microscaling.cpp pack.cpp partition.cpp permutation.cpp row_program.cpp
                           row_quantization.cpp thread_team.cpp)
target_link_libraries(qlx_cpu PUBLIC qlx_platform)

# Only these objects get instruction-set flags, and the kernel table guards every way into them.
function(add_for_isa name source)
  add_library(${name} OBJECT ${source})
  target_compile_options(${name} PRIVATE -O3 ${ARGN})
  target_sources(qlx_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_kernel name)
  add_for_isa(kernel_${name} kernels/${name}.cpp ${ARGN})
endfunction()

function(add_loops table)
  add_for_isa(${table} loops/all.cpp -DQLX_LOOPS=${table} ${QLX_LOOP_FLAGS} ${ARGN})
endfunction()

add_kernel(portable)
add_loops(kPortableLoops)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_loops(kAvx2Loops ${avx2})
  add_loops(kAvx512Loops ${avx512})
  add_kernel(avx2 ${avx2})
  add_kernel(avx2_grouped ${avx2})
  add_kernel(avx_vnni ${avx2} -mavxvnni)
  add_kernel(avx512_vnni ${avx512} -mavx512vnni)
  add_kernel(amx ${avx512} -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_loops(kSveLoops -march=armv8.2-a+sve)
  add_kernel(neon -march=armv8.2-a+dotprod)
  add_kernel(sve -march=armv8.2-a+sve)
endif()
