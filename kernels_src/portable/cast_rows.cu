// Quantizes into one output of x's orientation, in one pass and straight from registers.
#include "portable/cells.cuh"
#include "portable/scaling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Values<kInput>;

FP8RT_DEVICE bool has_short_blocks(const CastRowsParams& params) {
  return params.out.block.across == kBlockLength;
}

/// With 1x128 blocks, neighbouring threads share a block, so that each needs only one multiplier.
FP8RT_DEVICE int sharers_of(const CastRowsParams& params) {
  return has_short_blocks(params) ? kThreadsPerScale : params.teams.size();
}

FP8RT_DEVICE Place place_of(const CastRowsParams& params, const Cell& cell) {
  Place place = place_in_team<Input>(params.teams, cell, sharers_of(params));
  if (!has_short_blocks(params)) place.col = aligned_to<Run<1>>(params.out.codes, place).col;
  return place;
}

FP8RT_DEVICE void cast_segment(const CastRowsParams& params, const Cell& cell) {
  const CastOutput& out = params.out;
  const bool short_blocks = has_short_blocks(params);
  const int sharers = sharers_of(params);
  const Place place = place_of(params, cell);
  Input runs[kRunsPerThread];
  load_runs(runs, params.x, place);
  TensorScale scale(params.scaler);
  scale.settle();
  spoil_infinities<kInput>(runs);

  float multiplier = scale.multiplier();
  float amax = 0;
  const bool by_blocks = params.scaler.source == ScaleSource::blocks;
  if (by_blocks || scale.records()) amax = amax_of<kInput, kRunsPerThread>(runs);
  if (by_blocks) {
    amax = team_max(amax, sharers);
    const bool is_first = (threadIdx.x & (sharers - 1)) == 0 && (short_blocks || cell.across == 0);
    multiplier = block_multiplier(params.scaler, out, place.row, place.col, amax, is_first);
  } else if (cell.is_first() && threadIdx.x == 0) {
    scale.write(out.scales);
  }
  if (params.scaler.overflow_to_nan) spoil_overflows<kInput, kFormat>(runs, multiplier);

  Run<1> codes[kRunsPerThread];
  encode_runs<kInput, kFormat>(runs, multiplier, codes);
  store_runs(codes, out.codes, place);
  if (scale.records()) scale.record(amax);
}

extern "C" __global__ void __launch_bounds__(kLargestTeam)
    fp8rt_cast_rows(const CastRowsParams params) {
  prefetch_runs<Input, kRunsPerThread>(params.x, place_of(params, {blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_cell(params.teams.cells, [&](const Cell& cell) { cast_segment(params, cell); });
}

}  // namespace fp8rt::portable
