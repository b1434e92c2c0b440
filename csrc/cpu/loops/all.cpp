// Compiled once per vector width, with QLX_LOOPS naming the table.
#include "cpu/loops/attention.h"
#include "cpu/loops/decoding_attention.h"
#include "cpu/loops/elementwise.h"
#include "cpu/loops/embedding.h"
#include "cpu/loops/epilogue.h"
#include "cpu/loops/fp8_tile.h"
#include "cpu/loops/microscale.h"
#include "cpu/loops/row_program.h"
#include "cpu/loops/row_quantizer.h"
#include "cpu/loops/transpose.h"

namespace qlx::cpu {

extern const Loops QLX_LOOPS{.prepare_rows = prepare_rows,
                             .load_column_parameters = load_column_parameters,
                             .apply_epilogue = apply_epilogue,
                             .quantize_rows = quantize_rows,
                             .decode_embedding_row = decode_embedding_row,
                             .run_elementwise = run_elementwise,
                             .transpose = transpose,
                             .run_microscaling = run_microscaling,
                             .encode_floats = encode_floats,
                             .run_row_program = run_row_program,
                             .attend_query_block = attend_query_block,
                             .attend_key_partition = attend_key_partition,
                             .merge_key_partitions = merge_key_partitions,
                             .fp8 = {multiply_fp8_tile, kMaxTileRows, DType::F32, 2 * kLanes}};

}  // namespace qlx::cpu
