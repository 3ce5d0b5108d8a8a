#include "cpu/steps/scales.hpp"

namespace fp8rt::cpu {
namespace {

constexpr i64 kDecodedCols = 2048;

/// The output has the wider elements, so it is the codes that get transposed.
Dequantize oriented(const Dequantize& step) {
  if (!prefers_transpose(step.out)) return step;
  return {step.x.transposed(), step.out.transposed()};
}

Tiling tiling_for(const Dequantize& step) {
  const bool in_strips = step.x.codes.has_contiguous_rows() && step.out.has_contiguous_rows() &&
                         !changes_along_rows(step.x.block);
  return in_strips ? Tiling::strips(step.out, kDecodedCols)
                   : Tiling::squares(step.out, step.x.block);
}

void dequantize_tile(const Kernels& kernels, const Dequantize& step, const Tile& tile) {
  alignas(64) std::array<u8, Tiling::kSide * Tiling::kSide> gathered;
  alignas(64) std::array<float, kDecodedCols> values;
  const Matrix codes = with_contiguous_rows(tile.of(step.x.codes), gathered.data());
  const Matrix out = tile.of(step.out);
  const TileFactors scales(tile, step.x.scales, step.x.block);
  const auto decode = kernels.format(codes.dtype).decode;
  const bool is_direct = out.dtype == DType::float32 && out.has_contiguous_rows();

  for (i64 row = 0; row < tile.rows; ++row) {
    float* decoded = is_direct ? pointer<float>(out.at(row, 0)) : values.data();
    decode(pointer<const u8>(codes.at(row, 0)), tile.cols, scales.of_row(row), decoded);
    if (!is_direct) write_row(kernels, decoded, out.row_range(row, 1));
  }
}

}  // namespace

void run(const Machine& machine, const Dequantize& step) {
  const Dequantize job = oriented(step);
  tiling_for(job).for_each(machine.pool,
                           [&](const Tile& tile) { dequantize_tile(machine.kernels, job, tile); });
}

std::string explain(const Machine& machine, const Dequantize& step) {
  return concat("dequantize ", step.out, ' ', step.x.codes.dtype, " to ", step.out.dtype,
                " isa=", machine.kernels.name, ' ',
                tiling_for(oriented(step)).explain(machine.pool));
}

}  // namespace fp8rt::cpu
