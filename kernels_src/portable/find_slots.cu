// Divides ragged groups into slots, with a warp for each group.
#include "portable/ragged.cuh"

namespace fp8rt::portable {

extern "C" __global__ void __launch_bounds__(kThreads)
    fp8rt_find_slots(const FindSlotsParams params) {
  const RaggedGroups& groups = params.groups;
  const i64 thread = i64{blockIdx.x} * kThreads + threadIdx.x;
  const i64 threads = i64{gridDim.x} * kThreads;
  const int lane = threadIdx.x % kWarpSize;
  follow_previous_kernel();

  for (i64 i = thread; i < params.amax_count; i += threads) entry_of(params.amaxes, i) = 0;
  for (i64 next = thread / kWarpSize; next < groups.count; next += threads / kWarpSize) {
    const auto group = static_cast<i32>(next);
    const auto [start, used, end] = bounds_of(groups, group);
    const i32 first = start / kTileSide + group;
    const i32 last = (group + 1 < groups.count ? end : groups.rows) / kTileSide + group;
    for (i32 number = first + lane; number <= last; number += kWarpSize) {
      const i32 skipped = (number - first) * kTileSide;
      const i32 rows = min(used - start - skipped, kTileSide);
      (&global<Slot>(params.slots))[number] = rows > 0 || number == first
                                                  ? Slot{{start + skipped, rows}, group, number}
                                                  : Slot{.group = -1};
    }
    if (lane == 0) {
      (&global<Slot>(params.slots_of_groups))[group] = {
          {first, ceil_div(used - start, kTileSide)}, group, group};
    }
  }
}

}  // namespace fp8rt::portable
