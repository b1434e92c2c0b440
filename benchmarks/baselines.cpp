// Benchmark baselines: peak multiply rate, read bandwidth, and operators that do nothing.
#include "torch/operators.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

using namespace qlx::ops;

template <class Result, class... Args>
constexpr auto make_empty_operator(Result (*)(Call&, Args...)) {
  return [](StableIValue* stack, uint64_t, uint64_t outputs) {
    const auto arguments = unbox_arguments<Args...>(stack);
    for (uint64_t i = 0; i < outputs; ++i) stack[i] = box(std::get<0>(arguments));
  };
}

// The instruction is an opaque asm statement, so the compiler can neither drop nor merge the chains.
#define QLX_RATE(name, isa, Vector, instruction, macs)                                                       \
  __attribute__((target(isa))) int64_t name(int64_t steps) {                                                 \
    Vector sums[12] = {}, operand = {1};                                                                     \
    for (int64_t step = 0; step < steps; ++step) {                                                           \
      _Pragma("GCC unroll 12") for (Vector& sum : sums) asm volatile(instruction " %1, %1, %0" : "+x"(sum) : \
                                                                     "x"(operand));                          \
    }                                                                                                        \
    return steps * 12 * macs;                                                                                \
  }

#ifdef __x86_64__
QLX_RATE(avx512_vnni, "avx512vnni", __v16si, "vpdpbusd", 64)
QLX_RATE(avx_vnni, "avxvnni", __v8si, "%{vex%} vpdpbusd", 32)
QLX_RATE(avx2, "avx2", __v8si, "vpmaddubsw", 32)
#endif

}  // namespace

STABLE_TORCH_LIBRARY(empty, library) {
#define QLX_DEFINE(name, function, schema) library.def(name schema);
  QLX_OPERATORS(QLX_DEFINE)
  library.def(
      "qlinear_pointwise(Tensor qx, float x_scale, int x_zero_point, Tensor qw, Tensor w_scale, Tensor? w_zero_point, "
      "Tensor? bias, float output_scale, int output_zero_point, ScalarType? output_dtype, str post_op_name, "
      "float?[] post_op_args, str post_op_algorithm) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(empty, CPU, library) {
#define QLX_EMPTY(name, function, schema) library.impl(name, make_empty_operator(function));
  QLX_OPERATORS(QLX_EMPTY)
  library.impl("qlinear_pointwise", make_empty_operator(ScalarOneDnnOperator::unary<Call&>));
}

// Runs the kernel's multiply instruction alone on each thread. Returns the product count; 0 if unknown.
extern "C" int64_t run_multiply_loop(const char* kernel, int thread_count, int64_t steps) {
  int64_t products = 0;
#ifdef __x86_64__
  const std::string_view name = kernel;
#pragma omp parallel num_threads(thread_count) reduction(+ : products)
  products += name == "avx512_vnni" ? avx512_vnni(steps)
              : name == "avx_vnni"  ? avx_vnni(steps)
              : name == "avx2"      ? avx2(steps)
                                    : 0;
#endif
  return products;
}

// Reads one word of each cache line, in four streams a thread.
extern "C" int64_t run_read_loop(const int64_t* data, int64_t bytes, int thread_count) {
  // Not a power of two, at which the streams would conflict in cache sets and memory banks.
  const int64_t quarter = bytes / 4 / sizeof(int64_t) - 8 * 1361;
  int64_t sum = 0;
#pragma omp parallel for num_threads(thread_count) reduction(+ : sum)
  for (int64_t i = 0; i < quarter; i += 8)
    sum += data[i] + data[i + quarter] + data[i + 2 * quarter] + data[i + 3 * quarter];
  return sum;
}
