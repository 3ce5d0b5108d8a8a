// Split-K for wide tiles. Each box's rows belong to one of the blocks that divide K. The others
// send it their partials, and it adds them in the order of K, so the bits never depend on timing.
// The partials take the place of the stages, which the cluster needs no more, having only this
// tile.
#pragma once

#include "sm90/pipeline.cuh"

namespace fp8rt::sm90 {

/// A float4 ties its registers' parity to its order, as wgmma does for the sums. With neighbours
/// traded, each total lies in another register bank than the sum that is added to it.
FP8RT_DEVICE float4 traded(const float* values) {
  return {values[1], values[0], values[3], values[2]};
}

/// True, with the whole sums in `totals`, in the warp that owns them.
FP8RT_DEVICE bool reduce_split_k(Totals& totals, const MatmulParams& params, Consumer consumer) {
  constexpr int kPartials = kTile.partials();
  constexpr int kWarpBytes = kPartials * kPartialBytes;
  const Barriers barriers(params.layout);
  const u32 parts = params.split.value;
  const u32 part = part_of_k(params);
  constexpr u32 kTogether = kTile.warps_of_box();
  const u32 owner = params.split.remainder(consumer.warp / kTogether);
  const auto block_of = [&](u32 of_part) {
    return of_part << params.multicast_shift | multicast_rank(params);
  };
  const auto values_of = [&](int partial) {
    return totals[partial % kFragments] + partial / kFragments * 4;
  };
  const u32 place =
      params.split.quotient(consumer.warp / kTogether) * kTogether + consumer.warp % kTogether;
  const u32 first = place * parts * kWarpBytes + lane() * sizeof(float4);

  if (lane() == 0)
    barrier_expect(barriers.partials_full(), owner == part ? (parts - 1) * kWarpBytes : 0);
  __syncwarp();
  if (lane() < parts) barrier_arrive_in_cluster(in_block(barriers.stages_free(), block_of(lane())));
  barrier_wait(barriers.stages_free(), 0);

  const u32 own = first + part * kWarpBytes;
  if (owner != part) {
    const SharedAddress to = in_block(shared_base() + own, block_of(owner));
    const SharedAddress full = in_block(barriers.partials_full(), block_of(owner));
#pragma unroll
    for (int partial = 0; partial < kPartials; ++partial) {
      send_four(to + partial * kPartialBytes, traded(values_of(partial)), full);
    }
    return false;
  }

#pragma unroll
  for (int partial = 0; partial < kPartials; ++partial) {
    *shared_at<float4>(own + partial * kPartialBytes) = traded(values_of(partial));
  }
  for_each_total([&](int fragment, int index) { totals[fragment][index] = -0.0F; });
  barrier_wait(barriers.partials_full(), 0);
#pragma unroll 1
  for (u32 from = first; from < first + parts * kWarpBytes; from += kWarpBytes) {
#pragma unroll
    for (int partial = 0; partial < kPartials; ++partial) {
      const float4 added = *shared_at<float4>(from + partial * kPartialBytes);
      float* values = values_of(partial);
      values[1] += added.x;
      values[0] += added.y;
      values[3] += added.z;
      values[2] += added.w;
    }
  }
  return true;
}

}  // namespace fp8rt::sm90
