#include "gpu/elementwise/amax.hpp"

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/elementwise/mx.hpp"
#include "gpu/lower.hpp"
#include "portable/elementwise.h"

namespace fp8rt::gpu {
namespace elementwise {
namespace {

using portable::AmaxTarget;
using portable::kAmaxThreads;

bool has_whole_side(Block block) {
  return block.down == Block::kWhole || block.across == Block::kWhole;
}

portable::AmaxTable table_of(const BlockAmaxes& table) {
  return {view_of(table.amaxes), shape_of(table.block), has_whole_side(table.block) ? 1 : 0};
}

void reduce_rows(const Matrix& x, const Matrix& out, Sequence& sequence) {
  const portable::Teams teams = teams_for(x.rows, aligned_vectors(x), kAmaxThreads);
  sequence.launch(amax_rows_kernel(x.dtype), grid_for(teams.tiles, kAmaxThreads),
                  portable::AmaxRowsParams{view_of(x), teams, AmaxTarget::rows, view_of(out), {}});
}

}  // namespace

int reduce_tensor(const Matrix& x, AmaxTarget target, Address out,
                  const portable::CastScaler& scaler, Sequence& sequence, int most_parts) {
  const Matrix walked = x.is_dense() ? as_one_row(x) : x;
  const portable::Teams teams = teams_for(walked.rows, aligned_vectors(walked), kAmaxThreads);
  const Geometry geometry = grid_for(teams.tiles, kAmaxThreads, most_parts);
  sequence.launch(
      amax_rows_kernel(x.dtype), geometry,
      portable::AmaxRowsParams{view_of(walked), teams, target, {.address = out}, scaler});
  return static_cast<int>(geometry.grid[0] * geometry.grid[1]);
}

void reduce_blocks(const Matrix& x, std::span<const BlockAmaxes> tables, Sequence& sequence) {
  if (tables[0].block.is_mx()) {
    reduce_mx_blocks(x, tables[0].amaxes, tables[0].block, sequence);
    return;
  }
  if (tables.size() == 1 && tables[0].block == kRowBlock) {
    reduce_rows(x, tables[0].amaxes, sequence);
    return;
  }
  portable::AmaxTilesParams params{view_of(x), tiles_of(x), table_of(tables[0]), {}};
  if (tables.size() == 2) params.second = table_of(tables[1]);
  sequence.launch(amax_tiles_kernel(x.dtype), grid_for(params.tiles), params);
}

void clear_amaxes(const Matrix& amaxes, Sequence& sequence) {
  const Matrix row = amaxes.rows == 1 ? amaxes : amaxes.transposed();
  sequence.launch(fill_kernel(), thread_for_each(row.cols), portable::FillParams{view_of(row), 0});
  sequence.note("clears the amaxes that the next kernel raises");
}

void prepare_block_reductions(DType input, Sequence& sequence) {
  sequence.also_prepare(fill_kernel());
  sequence.also_prepare(amax_rows_kernel(input));
  sequence.also_prepare(amax_tiles_kernel(input));
}

}  // namespace elementwise

void lower(const Amax& step, Sequence& sequence) {
  using namespace elementwise;
  if (step.out.empty()) return;
  if (has_whole_side(step.block)) clear_amaxes(step.out, sequence);
  if (step.x.empty()) return;

  const bool flipped = is_column_major(step.x);
  const Matrix x = flipped ? step.x.transposed() : step.x;
  if (step.block.is_tensor()) {
    reduce_tensor(x, AmaxTarget::tensor, step.out.address, {}, sequence);
  } else {
    const BlockAmaxes table = flipped ? BlockAmaxes{step.out.transposed(), step.block.transposed()}
                                      : BlockAmaxes{step.out, step.block};
    reduce_blocks(x, {&table, 1}, sequence);
    // A single row is never flipped, so rows and columns would change places.
    if (sequence.purpose() == Purpose::prepare && flipped && has_whole_side(step.block)) {
      prepare_block_reductions(x.dtype, sequence);
    }
  }
  sequence.note("finds the ", step.block, " amaxes of ", step.x);
}

}  // namespace fp8rt::gpu
