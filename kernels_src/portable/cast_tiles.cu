// Quantizes square tiles into one output of each orientation, from one read of x.
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Fragment<size_of(kInput)>;

/// Of this thread's line. It writes the scales.
FP8RT_DEVICE float choose_multiplier(const CastTilesParams& params, const Tile& tile,
                                     const Input& fragment, const TensorScale& scale) {
  if (params.scaler.source == ScaleSource::blocks) {
    float amax = line_amax<kInput>(fragment);
    if (is_square(params.by_rows) || is_square(params.by_columns)) amax = block_max(amax);
    return line_multiplier(params.scaler, read_late(params.by_rows), read_late(params.by_columns),
                           tile, amax);
  }
  if (tile.is_first() && threadIdx.x == 0) {
    scale.write(params.by_rows.scales);
    scale.write(params.by_columns.scales);
  }
  if (scale.records()) scale.record(amax_of<kInput, kVectorLength>(fragment));
  return scale.multiplier();
}

FP8RT_DEVICE void cast_tile(const CastTilesParams& params, const Tile& tile) {
  __shared__ Multipliers multipliers;

  const DelayedState state(params.scaler);
  Input fragment;
  load_vectors(fragment, params.x, place_in_tile(tile));
  TensorScale scale(params.scaler, state);
  scale.settle();
  if (const View& sums = read_late(params.sums); sums.rows != 0) {
    sum_columns<kInput, kFragments>(fragment, place_in_tile(tile), sums);
  }
  infinities_to_nan<kInput>(fragment);
  multipliers.of_line[threadIdx.x] = choose_multiplier(params, tile, fragment, scale);
  sync_block();
  if (params.scaler.overflow_to_nan)
    overflows_to_nan<kInput, kFormat>(fragment, scale.multiplier());
  write_tile(read_late(params.by_rows), read_late(params.by_columns), tile,
             [&](bool of_columns, Fragment<1>& codes) {
               encode<kInput, kFormat>(fragment, multipliers, of_columns, codes);
             });
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_cast_tiles(const FP8RT_GRID_CONSTANT CastTilesParams params) {
  prefetch_vectors<Values<kInput>, kVectorLength>(params.x,
                                                  place_in_tile({blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) { cast_tile(params, tile); });
  count_replay(params.scaler);
}

}  // namespace fp8rt::portable
