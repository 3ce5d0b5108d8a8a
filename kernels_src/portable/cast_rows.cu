// Quantizes into one output of x's orientation, in one pass and straight from registers.
#include "portable/scaling.cuh"
#include "portable/scheduler.cuh"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Values<kInput>;

/// For a delayed scaler. The grid has a block for each tile, and finds a missing amax by itself.
constexpr bool kDelayed = FP8RT_DELAYED;

FP8RT_DEVICE bool has_short_blocks(const CastRowsParams& params) {
  return !kDelayed && params.out.block.across != kWhole;
}

/// Neighbouring threads share a short block, so that each needs only one multiplier.
FP8RT_DEVICE int sharers_of(const CastRowsParams& params) {
  return has_short_blocks(params) ? threads_per_scale(params.out.block.across)
                                  : params.teams.size();
}

FP8RT_DEVICE Place place_of(const CastRowsParams& params, const Tile& tile) {
  Place place = place_in_team<Input>(params.teams, tile, sharers_of(params));
  if (!has_short_blocks(params)) place.col = aligned_to<Vector<1>>(params.out.codes, place).col;
  return place;
}

/// Returns the amax of the thread's vectors, if the scales or the scaler need it.
FP8RT_DEVICE float cast_segment(Input (&vectors)[kVectorsPerThread], const TensorScale& scale,
                                const CastRowsParams& params, const Tile& tile,
                                const Place& place) {
  const CastOutput& out = params.out;
  infinities_to_nan<kInput>(vectors);
  float multiplier = scale.multiplier();
  float amax = 0;
  const bool by_blocks = !kDelayed && params.scaler.source == ScaleSource::blocks;
  if (by_blocks || scale.records()) amax = amax_of<kInput, kVectorsPerThread>(vectors);
  if (by_blocks) {
    const int sharers = sharers_of(params);
    amax = team_max(amax, sharers);
    const bool is_first =
        (threadIdx.x & (sharers - 1)) == 0 && (has_short_blocks(params) || tile.across == 0);
    multiplier = block_multiplier(params.scaler, out, place.row, place.col, amax, is_first);
  } else if (tile.is_first() && threadIdx.x == 0) {
    scale.write(out.scales);
  }
  if (params.scaler.overflow_to_nan) overflows_to_nan<kInput, kFormat>(vectors, multiplier);

  Vector<1> codes[kVectorsPerThread];
  encode_vectors<kInput, kFormat>(vectors, multiplier, codes);
  store_vectors(codes, out.codes, place);
  return amax;
}

/// Takes the whole tensor, for a delayed scaler that turns out to have no multiplier.
FP8RT_DEVICE void reduce_and_cast(const CastRowsParams& params, TensorScale& scale) {
  // Constants here spare the registers of all else that a scheduler can do.
  const u32 tiles = gridDim.x * gridDim.y;
  const Schedule schedule{.scope = Scope::grid,
                          .block_per_tile = 1,
                          .blocks = params.reducing_blocks,
                          .tiles = tiles,
                          .streamed = tiles};
  TileScheduler scheduler(schedule, blockIdx.y * gridDim.x + blockIdx.x, params.counters);
  if (!scheduler.start()) return;
  const auto across = static_cast<u32>(params.teams.tiles.across);
  const auto current = [&] { return Tile{scheduler.tile() / across, scheduler.tile() % across}; };
  Input vectors[kVectorsPerThread];
  float amax = 0;
  do {
    scheduler.request();
    load_vectors(vectors, params.x, place_of(params, current()));
    infinities_to_nan<kInput>(vectors);
    amax = fmaxf(amax, amax_of<kInput, kVectorsPerThread>(vectors));
  } while (scheduler.advance());
  scheduler.reduce(amax);
  scale.settle(amax);
  scale.record(amax);
  while (scheduler.next_to_cast()) {
    const Place place = place_of(params, current());
    load_vectors(vectors, params.x, place);
    cast_segment(vectors, scale, params, current(), place);
  }
  scheduler.finish();
}

FP8RT_DEVICE void cast_tile(const CastRowsParams& params, const Tile& tile) {
  const Place place = place_of(params, tile);
  const DelayedState state(params.scaler);
  Input vectors[kVectorsPerThread];
  load_vectors(vectors, params.x, place);
  TensorScale scale(params.scaler, state);
  scale.settle();
  const float amax = cast_segment(vectors, scale, params, tile, place);
  if (scale.records()) scale.record(amax);
}

/// The seeded path is one straight run of code, with its `place` found before the wait. Sharing
/// `cast_tile` costs a tensor of 5 M elements a fifth more time.
FP8RT_DEVICE void cast_delayed(const CastRowsParams& params, const Tile& tile, const Place& place) {
  const CastScaler& scaler = params.scaler;
  const DelayedState state(scaler);
  Input vectors[kVectorsPerThread];
  load_vectors(vectors, params.x, place);
  TensorScale scale(scaler, state.multiplier(), state.is_frozen());
  const float not_cast = float_of(0x7F800000);  // No amax is infinite.
  const float amax =
      block_max(scale.needs_amax() ? not_cast : cast_segment(vectors, scale, params, tile, place));
  if (amax == not_cast) return reduce_and_cast(params, scale);
  if (threadIdx.x == 0 && !state.is_frozen())
    atomic_max(scaler.state + kStatePending * sizeof(float), amax);
}

extern "C" __global__ void __launch_bounds__(kLargestTeam)
    fp8rt_cast_rows(const CastRowsParams params) {
  const Tile first{blockIdx.y, blockIdx.x};
  const Place place = place_of(params, first);
  prefetch_vectors<Input, kVectorsPerThread>(params.x, place);
  if (kDelayed) prefetch_replay_counter(params.scaler);
  follow_previous_kernel();
  if (kDelayed) {
    cast_delayed(params, first, place);
  } else {
    for_each_tile(params.teams.tiles, [&](const Tile& tile) { cast_tile(params, tile); });
  }
  count_replay(params.scaler);
}

}  // namespace fp8rt::portable
