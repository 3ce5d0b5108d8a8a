// Quantizes each token once, with row or 1x128 blocks, and writes it to all of its sorted rows.
#include "common/reduce.cuh"
#include "portable/formats.cuh"
#include "portable/ragged.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Values<kInput>;

FP8RT_DEVICE void dispatch_tile(const DispatchParams& params, const Tile& tile) {
  const CastOutput& out = params.out;
  const Routes& routes = params.routes;
  const Place place = place_in_team<Input>(params.teams, tile);
  Input vectors[kVectorsPerThread];
  load_vectors(vectors, params.x, place);
  infinities_to_nan<kInput>(vectors);

  // Neighbouring threads hold neighbouring vectors, so that a warp writes whole cache lines.
  constexpr int kSharers = kBlockLength / kVectorLength;
  const bool spans_row = out.block.across == kWhole;
  const float of_row =
      spans_row ? team_max(amax_of<kInput, kVectorsPerThread>(vectors), params.teams.size()) : 0;
  const int own = team_lane(params.teams) % kSharers;
  Vector<1> codes[kVectorsPerThread];
  float own_multiplier = 1;
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const float amax = spans_row ? of_row : team_max(amax_of<kInput>(&vectors[i]), kSharers);
    const float multiplier =
        multiplier_for(amax, params.scaler.ceiling, params.scaler.power_of_two);
    if (own == i) own_multiplier = multiplier;
    with_format(params.is_e5m2, [&](auto format) {
      codes[i] = round_vector<decltype(format)::kFormat>(
          [&](int at) { return value_of<kInput>(vectors[i], at) * multiplier; });
    });
  }
  if (place.row >= routes.tokens) return;

  // The first few of a block's sharers each write the scale of one of their vectors.
  const i64 block =
      spans_row ? team_lane(params.teams) : (place.col + own * place.col_step) / kBlockLength;
  const bool writes_scale = own < kVectorsPerThread && block < out.scales.cols;
  const float scale = 1 / own_multiplier;
  const Address rows = routes.rows + place.row * routes.top_k * sizeof(i32);
  i32 row = entry_of(rows, 0);
  for (int choice = 1; choice <= routes.top_k; ++choice) {
    const i32 next = choice < routes.top_k ? entry_of(rows, choice) : 0;
    if (row >= 0) {
      store_vectors(codes, out.codes, {row, place.col, 0, place.col_step});
      if (writes_scale) store_scale(out.scales, row, block, scale);
    }
    row = next;
  }
}

extern "C" __global__ void __launch_bounds__(kLargestTeam)
    fp8rt_dispatch(const DispatchParams params) {
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) { dispatch_tile(params, tile); });
}

}  // namespace fp8rt::portable
