#include "cpu/chunks.h"

namespace qlx::cpu {
namespace {

int64_t count_layers_per_column(const LinearProblem& problem) { return problem.gated ? 2 : 1; }
int64_t count_padded_channels(const Layer& layer) { return round_up(layer.weight.channel_count, kColumnGranule); }

struct Channels {
  const Layer* layers = nullptr;  // two if the problem is gated
  int64_t first = 0, count = 0;
};

// The part of `columns` that is in the same layer as its first column.
Channels find_channels(const LinearProblem& problem, Range columns) {
  if (columns.begin >= columns.end) return {problem.layers};
  Channels found{problem.layers, columns.begin};
  for (; found.first >= count_padded_channels(*found.layers); found.layers += count_layers_per_column(problem))
    found.first -= count_padded_channels(*found.layers);
  found.count = minimum(columns.end - columns.begin, found.layers->weight.channel_count - found.first);
  return found;
}

// Without data if the addend is not laid out like the output.
Matrix to_matrix(const Addend& other) {
  if (other.rows.rank != 1 || other.column_stride != 1) return {};
  return {other.values.data, other.values.dtype, other.values.strides[0]};
}

PrefetchRegion get_prefetch_region(const Matrix& m, int64_t row, int64_t column, int64_t column_count) {
  if (!m.data) return {};
  return {static_cast<const char*>(get_address(m, row, column)), m.row_stride * get_element_bytes(m.dtype),
          column_count * get_element_bytes(m.dtype)};
}

// A model's layers evict each other from the cache, and a chunk cannot start without these.
void prefetch_column_parameters(const Layer& layer, int64_t first, int64_t count) {
  const Weight& w = layer.weight;
  const bool has_sums = is_per_channel_int8(w.format);
  const StridedOperand sums{has_sums ? w.data + get_channel_sums_offset(w.channel_count, w.depth) : nullptr, DType::I32,
                            has_sums};
  const StridedOperand row_sums{layer.row_sums, DType::F32, layer.row_sums != nullptr};
  for (const StridedOperand& values : {sums, row_sums, layer.scale, layer.bias}) {
    for (int64_t i = 0; values.stride == 1 && i < count; i += kPanelWidth)
      __builtin_prefetch(advance(values.data, values.dtype, first + i));
  }
}

// One layer's part in a chunk.
struct LayerChunk {
  ColumnParameters columns;
  PanelFormat panel_format;
  const int8_t *weights, *next_weights;
  int64_t remaining_lines, lines_per_tile;  // of next_weights
};

void multiply_channels(const LinearProblem& problem, const Loops& loops, const MicroKernel& micro_kernel,
                       const PreparedRows& rows, Range range, Channels chunk, Channels next) {
  alignas(64) int32_t products[kMaxTileRows * kTileColumns];
  alignas(64) float gate[kMaxTileRows * kTileColumns];
  const int64_t layer_count = count_layers_per_column(problem), tile_rows = micro_kernel.tile_rows / rows.term_count;
  const int64_t tile_count = ceil_div(range.end - range.begin, tile_rows) * ceil_div(chunk.count, kTileColumns);
  const bool is_streaming = (range.end - range.begin) * rows.term_count <= kMaxStreamingRows;
  LayerChunk parts[2];
  for (int64_t i = 0; i < layer_count; ++i) {
    const Weight &weight = chunk.layers[i].weight, &next_weight = next.layers[i].weight;
    LayerChunk& part = parts[i];
    part.panel_format = {weight.format, get_packed_offsets(weight), problem.input.block_size};
    const int64_t stride = part.panel_format.offsets.stride,
                  next_stride = &weight == &next_weight ? stride : get_packed_offsets(next_weight).stride;
    part.weights = weight.data + chunk.first / kPanelWidth * stride;
    part.next_weights = next_weight.data + next.first / kPanelWidth * next_stride;
    part.remaining_lines = is_streaming ? 0 : ceil_div(next.count, kPanelWidth) * next_stride / kCacheLine;
    part.lines_per_tile = ceil_div(part.remaining_lines, maximum<int64_t>(tile_count, 1));
    prefetch_column_parameters(next.layers[i], next.first, next.count);
    loops.load_column_parameters(problem.input, rows, chunk.layers[i], chunk.first, chunk.count, part.columns);
  }

  for (int64_t row = range.begin; row < range.end; row += tile_rows) {
    const int64_t row_count = minimum(tile_rows, range.end - row);
    for (int64_t column = 0; column < chunk.count; column += kTileColumns) {
      const int64_t column_count = minimum(kTileColumns, chunk.count - column);
      const auto get_region = [&](const Matrix& m) {
        return rows.output_rows || rows.term_count > 1
                   ? PrefetchRegion{}
                   : get_prefetch_region(m, rows.first_row + row, chunk.first + column, column_count);
      };
      for (int64_t i = 0; i < layer_count; ++i) {
        const Layer& layer = chunk.layers[i];
        LayerChunk& part = parts[i];
        const int64_t line_count = minimum(part.lines_per_tile, part.remaining_lines);
        micro_kernel.multiply({.activations = rows.values + row * rows.term_count * rows.row_stride,
                               .row_stride = rows.row_stride,
                               .row_count = row_count * rows.term_count,
                               .depth = problem.input.depth,
                               .weights = part.weights + column / kPanelWidth * part.panel_format.offsets.stride,
                               .panel_count = ceil_div(column_count, kPanelWidth),
                               .panel_format = &part.panel_format,
                               .channel_scales = part.columns.scales + column,
                               .products = products,
                               .next_weights = part.next_weights,
                               .next_line_count = line_count,
                               .epilogue = {get_region(layer.out), get_region(to_matrix(layer.other))}});
        loops.apply_epilogue(layer, rows, part.columns,
                             {products, row, row_count, column, column_count, problem.gated ? gate : nullptr});
        part.next_weights += line_count * kCacheLine;
        part.remaining_lines -= line_count;
      }
    }
  }
}

}  // namespace

int64_t count_columns(const LinearProblem& problem) {
  int64_t count = 0;
  for (int64_t i = 0; i < problem.layer_count; i += count_layers_per_column(problem))
    count += count_padded_channels(problem.layers[i]);
  return count;
}

void prefetch_chunk_parameters(const LinearProblem& problem, Range columns) {
  const Channels chunk = find_channels(problem, columns);
  for (int64_t i = 0; i < count_layers_per_column(problem); ++i)
    prefetch_column_parameters(chunk.layers[i], chunk.first, chunk.count);
}

void multiply_chunk(const LinearProblem& problem, const Loops& loops, const MicroKernel& micro_kernel,
                    const PreparedRows& rows, Range range, Range columns, Range next_columns) {
  while (columns.begin < columns.end) {
    const Channels chunk = find_channels(problem, columns);
    columns.begin += round_up(chunk.count, kColumnGranule);
    multiply_channels(problem, loops, micro_kernel, rows, range, chunk,
                      find_channels(problem, columns.begin < columns.end ? columns : next_columns));
  }
}

}  // namespace qlx::cpu
