// An activation's forward or backward pass, for results that lie along x's rows. Blocks that are
// next to each other along y share a row, unless it has one scale.
#include "portable/activation.cuh"

namespace fp8rt::portable {

constexpr int kResidentBlocks = !kAligned ? 1 : (size_of(kInput) == 2 ? 3 : 2);

template <int Index>
FP8RT_DEVICE RowWriter writer_of(const ActivationParams& params, int& slots) {
  const RowWriter writer(params.results[unhoisted_uniform(Index)], params.teams, false, slots);
  slots += writer.slots();
  return writer;
}

extern "C" __global__ void __launch_bounds__(largest_activation_team(kBackward), kResidentBlocks)
    fp8rt_activation_rows(const ActivationParams params) {
  const RowTeams& teams = params.teams;
  const Segment first(teams, row_in_group(teams, blockIdx.x), blockIdx.y);
  first.prefetch_first(params.x);
  first.prefetch_first(params.up);
  follow_previous_kernel();

  int slots = 0;
  RowWriter writers[] = {writer_of<0>(params, slots), writer_of<1>(params, slots),
                         writer_of<2>(params, slots)};
#pragma unroll
  for (int i = 0; i < kResults; ++i) writers[i].begin();

  for (i64 group = blockIdx.x; group < teams.groups; group += gridDim.x) {
    const i64 row = row_in_group(teams, group);
#pragma unroll 1
    for (i64 index = blockIdx.y; index < teams.segments; index += gridDim.y) {
      const Segment segment(teams, row, index);
      Inputs results[kResults];
      compute_results(results, params,
                      [&](Inputs& vectors, const View& view) { segment.load(vectors, view); });
#pragma unroll
      for (int i = 0; i < kResults; ++i) writers[i].put(results[i], segment, index);
    }
#pragma unroll
    for (int i = 0; i < kResults; ++i) writers[i].end_row(row);
  }
#pragma unroll
  for (int i = 0; i < kResults; ++i) writers[i].end();
}

}  // namespace fp8rt::portable
