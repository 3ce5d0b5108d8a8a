// Quantizes square tiles into one output of each orientation, from one read of x.
#include "portable/scaling.cuh"
#include "portable/tiles.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Patch<size_of(kInput)>;

/// One for each line of the tile. An element's multiplier is its row's times its column's, which is
/// exact because one of the two is 1.
struct alignas(kVectorBytes) Multipliers {
  float of_line[2 * kTile];
};

FP8RT_DEVICE bool is_square(const CastOutput& out) {
  return out.block.down == kBlockLength && out.block.across == kBlockLength;
}

FP8RT_DEVICE float line_multiplier(const CastScaler& scaler, const CastOutput& out,
                                   const Cell& cell, float amax) {
  const Line line(cell);
  if (!line.runs_along(out.block)) return 1;
  const bool is_first = (out.block.down != kWhole || cell.down == 0) &&
                        (out.block.across != kWhole || cell.across == 0) &&
                        (!is_square(out) || threadIdx.x == 0);
  return block_multiplier(scaler, out, line.row, line.col, amax, is_first);
}

/// Fills in the multipliers of both outputs and writes their scales.
FP8RT_DEVICE void choose_scales(const CastTilesParams& params, const Cell& cell, const Input& patch,
                                const TensorScale& scale, Multipliers& by_rows,
                                Multipliers& by_columns) {
  if (params.scaler.source == ScaleSource::blocks) {
    float amax = line_amax<kInput>(patch);
    if (is_square(params.by_rows) || is_square(params.by_columns)) amax = block_max(amax);
    by_rows.of_line[threadIdx.x] = line_multiplier(params.scaler, params.by_rows, cell, amax);
    by_columns.of_line[threadIdx.x] = line_multiplier(params.scaler, params.by_columns, cell, amax);
    return;
  }
  by_rows.of_line[threadIdx.x] = by_columns.of_line[threadIdx.x] =
      Line(cell).is_column ? 1 : scale.multiplier();
  if (cell.is_first() && threadIdx.x == 0) {
    scale.write(params.by_rows.scales);
    scale.write(params.by_columns.scales);
  }
  if (scale.records()) scale.record(amax_of<kInput, kRunLength>(patch));
}

FP8RT_DEVICE void encode(const Input& patch, const Multipliers& multipliers, Patch<1>& codes) {
  const float* of_row = multipliers.of_line + patch_row();
  const float* of_column = multipliers.of_line + kTile + patch_col();
#pragma unroll
  for (int row = 0; row < kRunLength; ++row) {
    codes[row] = round_run<kFormat>(
        [&](int col) { return value_of<kInput>(patch[row], col) * of_row[row] * of_column[col]; });
  }
}

FP8RT_DEVICE void cast_tile(const CastTilesParams& params, const Cell& cell) {
  __shared__ Multipliers by_rows;
  __shared__ Multipliers by_columns;
  __shared__ ByteTile tile;

  Input patch;
  load_runs(patch, params.x, place_in_tile(cell));
  TensorScale scale(params.scaler);
  scale.settle();
  spoil_infinities<kInput>(patch);
  choose_scales(params, cell, patch, scale, by_rows, by_columns);
  sync_block();
  if (params.scaler.overflow_to_nan) spoil_overflows<kInput, kFormat>(patch, scale.multiplier());

  // A loop, so that the code to encode and to store is compiled once.
  const int first = params.by_rows.codes.rows != 0 ? 0 : 1;
  const int last = params.by_columns.codes.rows != 0 ? 1 : 0;
  const bool same_codes = params.by_rows.block.down == params.by_rows.block.across;
  Patch<1> codes;
#pragma unroll 1
  for (int transposed = first; transposed <= last; ++transposed) {
    if (transposed == first || !same_codes) encode(patch, transposed ? by_columns : by_rows, codes);
    if (transposed) {
      tile.put_transposed(codes);
    } else {
      tile.put(codes);
    }
    tile.store(transposed ? params.by_columns.codes.transposed() : params.by_rows.codes,
               transposed ? cell.transposed() : cell);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_cast_tiles(const CastTilesParams params) {
  prefetch_runs<Values<kInput>, kRunLength>(params.x, place_in_tile({blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_cell(params.cells, [&](const Cell& cell) { cast_tile(params, cell); });
}

}  // namespace fp8rt::portable
