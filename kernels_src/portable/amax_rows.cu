// The amax of a whole tensor, or of each of its rows.
#include "portable/scaling.cuh"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Values<kInput>;

extern "C" __global__ void __launch_bounds__(kAmaxThreads, 2)
    fp8rt_amax_rows(const AmaxRowsParams params) {
  follow_previous_kernel();
  if (params.target == AmaxTarget::seed || params.target == AmaxTarget::pending) {
    const DelayedState state(params.scaler);
    if (params.target == AmaxTarget::seed ? state.multiplier() != 0 : broadcast(state.is_frozen()))
      return;
  }

  const Teams& teams = params.teams;
  float amax = 0;
  for_each_tile(teams.tiles, [&](const Tile& tile) {
    const Place place =
        aligned_to<Input>(params.x, place_in_team<Input>(teams, tile.mirrored(teams.tiles)));
    Input vectors[kVectorsPerThread];
    load_vectors(vectors, params.x, place);
    infinities_to_nan<kInput>(vectors);
    amax = fmaxf(amax, amax_of<kInput, kVectorsPerThread>(vectors));
    if (params.target == AmaxTarget::rows) {
      amax = team_max(amax, teams.size());
      if (team_lane(teams) == 0 && place.row < params.x.rows) {
        atomic_max(params.out.at<sizeof(float)>(place.row, 0), amax);
      }
      amax = 0;
    }
  });
  if (params.target == AmaxTarget::rows) return;

  amax = block_max(amax);
  if (threadIdx.x != 0) return;
  if (params.target == AmaxTarget::pending) {
    atomic_max(params.scaler.state + kStatePending * sizeof(float), amax);
  } else if (params.target == AmaxTarget::tensor) {
    atomic_max(params.out.address, amax);
  } else {
    (&global<float>(params.out.address))[blockIdx.y * gridDim.x + blockIdx.x] = amax;
  }
}

}  // namespace fp8rt::portable
