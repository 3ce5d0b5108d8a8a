// Quantizes x's transpose under row scales, with one read of x from memory. A block finds the
// amaxes of one tile's columns, and then casts the tile `lag` before that, whose strip of columns
// has been reduced by then and is still in L2.
//
// Blocks draw tickets for their tiles, and wait only for lower tickets, which running blocks hold.
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Values<kInput>;
using InputFragment = Fragment<size_of(kInput)>;

/// One past the last lies to the right of the matrix.
FP8RT_DEVICE Tile tile_of(const CastColumnsParams& params, u32 number) {
  const u32 line = number >> params.log2_width;
  const u32 strip = line / params.tiles_down;
  return {line - strip * params.tiles_down, number + ((strip - line) << params.log2_width)};
}

FP8RT_DEVICE Address progress_of(const CastColumnsParams& params, i64 col) {
  return params.progress + (1 + col) * sizeof(u64);
}

/// The first half of the block publishes, since the second has the other tile's amaxes to wait for.
FP8RT_DEVICE void publish_amaxes(InputFragment& fragment, const CastColumnsParams& params,
                                 const Tile& tile) {
  __shared__ Input parts[kFragments][kFragments];
  infinities_to_nan<kInput>(fragment);
  parts[threadIdx.x / kFragments][threadIdx.x % kFragments] = amax_down<kInput>(fragment);
  sync_block();
  const i64 col = tile.across * kTileSide + threadIdx.x;
  if (threadIdx.x >= kTileSide || col >= params.x.cols) return;
  const float amax = column_max<kInput>(parts, threadIdx.x);
  // The sum covers the amax's half of the word too, so it cannot overtake the maximum.
  atomic_max(progress_of(params, col) + sizeof(u32), amax);
  atomic_add(progress_of(params, col), 1);
}

extern "C" __global__ void __launch_bounds__(kThreads, size_of(kInput) == 2 ? 3 : 2)
    fp8rt_cast_columns(const CastColumnsParams params) {
  __shared__ Multipliers multipliers;
  follow_previous_kernel();
  const u32 ticket = broadcast(threadIdx.x == 0 ? atomic_increment(params.progress) : 0);
  const Tile reduced = tile_of(params, ticket);
  const Tile tile = tile_of(params, ticket < params.lag ? params.tiles : ticket - params.lag);

  InputFragment fragment;
  load_down(fragment, params.x, place_in_tile(reduced));
  const Line line(tile);
  const bool waits = line.is_column && line.col < params.x.cols;
  u64 progress = waits ? load_acquire(progress_of(params, line.col)) : 0;
  publish_amaxes(fragment, params, reduced);
  if (tile.across * kTileSide >= params.x.cols) return;

  for_each_vector<Input::kSize, kVectorLength>(
      params.x, place_in_tile(tile),
      [&](int i, Address address) { load_for_last_time(fragment[i], address); });
  if (waits) {
    for (; static_cast<u32>(progress) != params.tiles_down; pause()) {
      progress = load_acquire(progress_of(params, line.col));
    }
    const float multiplier =
        multiplier_for(float_of(progress >> 32), params.scaler.ceiling, params.scaler.power_of_two);
    multipliers.of_line[threadIdx.x] = multiplier;
    if (tile.down == 0) store_scale(params.out.scales, 0, line.col, 1 / multiplier);
  }
  sync_block();

  __shared__ SharedTile staged;
  Fragment<1> codes;
  infinities_to_nan<kInput>(fragment);
  encode<kInput, kFormat>(fragment, multipliers, true, codes);
  staged.put_transposed(codes);
  staged.store(params.out.codes.transposed(), tile.transposed());
}

}  // namespace fp8rt::portable
