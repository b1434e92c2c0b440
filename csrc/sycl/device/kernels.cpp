// The entry points of the SYCL kernels. The build compiles each of them to a SPIR-V module of its own.
#include "sycl/device/blocks.h"
#include "sycl/device/elementwise.h"
#include "sycl/device/plans.h"
#include "sycl/device/prologue.h"
#include "sycl/device/weights.h"

using namespace qlx;
using namespace qlx::xpu;
namespace experimental = sycl::ext::oneapi::experimental;

#define QLX_KERNEL(dimensions)                                                              \
  extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((experimental::nd_range_kernel<dimensions>)) \
      SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((experimental::sub_group_size<kSubGroupSize>)) void

QLX_KERNEL(1) prologue(PrologueArguments p, experimental::work_group_memory<float[]> buffer) {
  RowPrologue(p, &buffer[0]).run();
}

QLX_KERNEL(1) long_row_prologue(PrologueArguments p) {
  RowPrologue(p, p.row_buffers + get_item().get_group(0) * get_row_buffer_size(p.padded_depth)).run();
}

QLX_KERNEL(2) matmul(MatmulArguments p) { multiply_row(p); }
QLX_KERNEL(1) embedding(EmbeddingArguments p) { embed_row(p); }

template <Operation Compiled>
using LowRankChunk = ElementwiseChunk<Compiled, kLowRank>;

QLX_KERNEL(3) copy(ElementwiseArguments<kLowRank> p) { LowRankChunk<Operation::Copy>(p).run(); }
QLX_KERNEL(3) convert(ElementwiseArguments<kLowRank> p) { LowRankChunk<Operation::Convert>(p).run(); }
QLX_KERNEL(3) apply_function(ElementwiseArguments<kLowRank> p) { LowRankChunk<Operation::Function>(p).run(); }
QLX_KERNEL(3) apply_derivative(ElementwiseArguments<kLowRank> p) { LowRankChunk<Operation::Derivative>(p).run(); }
QLX_KERNEL(3) high_rank_elementwise(ElementwiseArguments<kMaxRank> p) {
  ElementwiseChunk<Operation::Any, kMaxRank>(p).run();
}

QLX_KERNEL(1) row_program(RowProgramProblem p) { RowInterpreter(p).run(); }
QLX_KERNEL(1) cache_append(AttentionProblem p) { append_to_cache(p); }
QLX_KERNEL(1) attention(AttentionProblem p, experimental::work_group_memory<float[]> buffer) {
  attend_query(p, &buffer[0]);
}

QLX_KERNEL(1) gather(GatherArguments p) { gather_element(p); }
QLX_KERNEL(2) permutation(PermutationArguments p) { permute(p); }
QLX_KERNEL(1) microscale(MicroscalingProblem p) {
  visit_mx_format(p.narrow_dtype, [&]<class Format>(Format) QLX_LAMBDA { microscale_chunk<Format>(p); });
}
