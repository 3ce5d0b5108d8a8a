// Quantizes square tiles into one output of each orientation, from one read of x.
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Fragment<size_of(kInput)>;

/// Fills in the multipliers of both outputs and writes their scales.
FP8RT_DEVICE void choose_scales(const CastTilesParams& params, const Tile& tile,
                                const Input& fragment, const TensorScale& scale,
                                Multipliers& by_rows, Multipliers& by_columns) {
  if (params.scaler.source == ScaleSource::blocks) {
    float amax = line_amax<kInput>(fragment);
    if (is_square(params.by_rows) || is_square(params.by_columns)) amax = block_max(amax);
    by_rows.of_line[threadIdx.x] = line_multiplier(params.scaler, params.by_rows, tile, amax);
    by_columns.of_line[threadIdx.x] = line_multiplier(params.scaler, params.by_columns, tile, amax);
    return;
  }
  by_rows.of_line[threadIdx.x] = by_columns.of_line[threadIdx.x] =
      Line(tile).is_column ? 1 : scale.multiplier();
  if (tile.is_first() && threadIdx.x == 0) {
    scale.write(params.by_rows.scales);
    scale.write(params.by_columns.scales);
  }
  if (scale.records()) scale.record(amax_of<kInput, kVectorLength>(fragment));
}

FP8RT_DEVICE void cast_tile(const CastTilesParams& params, const Tile& tile) {
  __shared__ Multipliers by_rows;
  __shared__ Multipliers by_columns;
  __shared__ SharedTile staged;

  const DelayedState state(params.scaler);
  Input fragment;
  load_vectors(fragment, params.x, place_in_tile(tile));
  TensorScale scale(params.scaler, state);
  scale.settle();
  infinities_to_nan<kInput>(fragment);
  choose_scales(params, tile, fragment, scale, by_rows, by_columns);
  sync_block();
  if (params.scaler.overflow_to_nan)
    overflows_to_nan<kInput, kFormat>(fragment, scale.multiplier());

  // A loop, so that the code to encode and to store is compiled once.
  const int first = params.by_rows.codes.rows != 0 ? 0 : 1;
  const int last = params.by_columns.codes.rows != 0 ? 1 : 0;
  const bool same_codes = params.by_rows.block.down == params.by_rows.block.across;
  Fragment<1> codes;
#pragma unroll 1
  for (int transposed = first; transposed <= last; ++transposed) {
    if (transposed == first || !same_codes)
      encode<kInput, kFormat>(fragment, transposed ? by_columns : by_rows, codes);
    if (transposed) {
      staged.put_transposed(codes);
    } else {
      staged.put(codes);
    }
    staged.store(transposed ? params.by_columns.codes.transposed() : params.by_rows.codes,
                 transposed ? tile.transposed() : tile);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_cast_tiles(const CastTilesParams params) {
  prefetch_vectors<Values<kInput>, kVectorLength>(params.x,
                                                  place_in_tile({blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) { cast_tile(params, tile); });
  count_replay(params.scaler);
}

}  // namespace fp8rt::portable
