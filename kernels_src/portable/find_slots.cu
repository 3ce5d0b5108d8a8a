// Divides ragged groups into slots. Each warp takes a range of groups.
#include "portable/ragged.cuh"

namespace fp8rt::portable {

FP8RT_DEVICE void write_slots(const FindSlotsParams& params, i32 group, const GroupBounds& bounds) {
  const RaggedGroups& groups = params.groups;
  const int lane = threadIdx.x % kWarpSize;
  const i32 size = bounds.used - bounds.start;
  const i32 first = bounds.start / kTileSide + group;
  const i32 last = (group + 1 < groups.count ? bounds.end : groups.rows) / kTileSide + group;
  for (i32 number = first + lane; number <= last; number += kWarpSize) {
    const i32 skipped = (number - first) * kTileSide;
    const RowRange rows{bounds.start + skipped, min(size - skipped, kTileSide)};
    const bool is_used = rows.count > 0 || number == first;
    (&global<Slot>(params.slots))[number] = {rows, is_used ? group : -1, number};
  }
  const RowRange filled{first, ceil_div(size, kTileSide)};
  if (lane == 0) (&global<Slot>(params.slots_of_groups))[group] = {filled, group, group};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    fp8rt_find_slots(const FindSlotsParams params) {
  const RaggedGroups& groups = params.groups;
  const i32 thread = blockIdx.x * kThreads + threadIdx.x;
  const i32 threads = gridDim.x * kThreads;
  const i32 groups_of_warp = ceil_div(groups.count, threads / kWarpSize);
  const i32 first = thread / kWarpSize * groups_of_warp;
  follow_previous_kernel();

  for (i64 i = thread; i < params.amax_count; i += threads) entry_of(params.amaxes, i) = 0;
  if (first >= groups.count) return;
  i32 start = bounds_of(groups, first).start;
  for (i32 group = first; group < min(first + groups_of_warp, groups.count); ++group) {
    const GroupBounds bounds = bounds_from(groups, group, start);
    write_slots(params, group, bounds);
    start = bounds.end;
  }
}

}  // namespace fp8rt::portable
