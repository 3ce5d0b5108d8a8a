// Turns e4m3fn codes into e4m3fnuz ones where they lie, or else changes their scales to suit.
#include "common/fnuz.h"
#include "portable/cells.cuh"
#include "portable/copy.h"

namespace fp8rt::portable {

template <int Size, class Convert>
FP8RT_DEVICE void convert(const ToFnuzParams& params, const Cell& cell, Convert converted) {
  const Place place = aligned_to<Run<Size>>(params.x, place_in_team<Run<Size>>(params.teams, cell));
  Run<Size> runs[kRunsPerThread];
  load_runs(runs, params.x, place);
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    Run<Size> run{};
#pragma unroll
    for (int at = 0; at < kRunLength; ++at) run.insert(at, converted(runs[i].element(at)));
    store_run(run, params.x, place, i);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) fp8rt_to_fnuz(const ToFnuzParams params) {
  follow_previous_kernel();
  for_each_cell(params.teams.cells, [&](const Cell& cell) {
    if (params.holds_scales) {
      convert<4>(params, cell, [](u32 bits) { return bits_of(float_of(bits) * kFnuzScaleFactor); });
    } else {
      convert<1>(params, cell, [](u32 code) { return as_fnuz(code); });
    }
  });
}

}  // namespace fp8rt::portable
