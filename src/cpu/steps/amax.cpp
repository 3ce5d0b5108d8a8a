#include "cpu/steps/scales.hpp"

namespace fp8rt::cpu {
namespace {

bool is_by_column(const BlockValues& amaxes) { return amaxes.block.across == 1; }

Amax oriented(const Amax& step) {
  if (!prefers_transpose(step.x)) return step;
  return {step.x.transposed(), step.block.transposed(), step.out.transposed()};
}

Tiling tiling_for(const Amax& step) {
  const bool in_strips = step.x.has_contiguous_rows() && !changes_along_rows(step.block);
  return in_strips ? Tiling::strips(step.x, kInputStripCols) : Tiling::squares(step.x, step.block);
}

}  // namespace

void fill(const Matrix& values, float value) {
  change_each(values, [value](float /*old*/) { return value; });
}

void measure_tile(const Kernels& kernels, const Matrix& x, const Tile& tile,
                  std::span<const BlockValues> amaxes) {
  if (amaxes.empty()) return;
  const RealKernels& real = kernels.real(x.dtype);
  const bool needs_cols = std::ranges::any_of(amaxes, is_by_column);
  const bool needs_rows = !std::ranges::all_of(amaxes, is_by_column);
  std::array<float, Tiling::kSide> of_rows{};
  std::array<float, Tiling::kSide> of_cols{};
  float of_tile = 0;

  TileRows rows(tile, x);
  for (i64 row = 0; row < tile.rows; ++row) {
    // The processor does not guess that the next square follows this one.
    if (tile.cols == Tiling::kSide) {
      prefetch(x.at(tile.row + row, tile.col + tile.cols), tile.cols * size_of(x.dtype));
    }
    const void* elements = rows[row];
    if (needs_cols) real.raise_amaxes(elements, tile.cols, of_cols.data());
    if (needs_rows) of_rows[row] = real.amax(elements, tile.cols);
    of_tile = std::max(of_tile, of_rows[row]);
  }

  for (const BlockValues& wanted : amaxes) {
    const Matrix out = tile.of_scales(wanted.values, wanted.block);
    if (is_by_column(wanted)) {
      for (i64 col = 0; col < tile.cols; ++col) raise_to(float_at(out, 0, col), of_cols[col]);
    } else if (wanted.block.down == 1) {
      for (i64 row = 0; row < tile.rows; ++row) raise_to(float_at(out, row, 0), of_rows[row]);
    } else {
      raise_to(float_at(out, 0, 0), of_tile);
    }
  }
}

void run(const Machine& machine, const Amax& step) {
  const Amax job = oriented(step);
  const std::array amaxes{BlockValues{job.out, job.block}};
  fill(job.out, 0);
  tiling_for(job).for_each(
      machine.pool, [&](const Tile& tile) { measure_tile(machine.kernels, job.x, tile, amaxes); });
}

std::string explain(const Machine& machine, const Amax& step) {
  return concat("amax ", step.x, ' ', step.x.dtype, " block=", step.block,
                " isa=", machine.kernels.name, ' ',
                tiling_for(oriented(step)).explain(machine.pool));
}

}  // namespace fp8rt::cpu
