// One block of Hopper's FP8 GEMM, which is warp-specialized. One warpgroup produces: it streams
// operands into a ring of stages by TMA. The others consume: they multiply with wgmma, then run
// each tile's epilogue while the producers are already loading the next.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/fp8_output.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/repair.cuh"

namespace fp8rt::sm90 {

constexpr int kResidentBlocks = kTile.resident_blocks();
constexpr int kConsumerRegisters = kTile.consumer_registers(kResidentBlocks);

/// The epilogue's inputs go with the rhs's scales, and after them, so that they hold up no stage.
template <u32 Index>
FP8RT_DEVICE void load_scales(const MatmulParams& params, FixedSide<Index> side) {
  constexpr bool kFeedsEpilogue = kHasScaleBias && Index == 1;
  if constexpr (!kScalesAlongK && !kGrouped) wait_until_set_up<true>(params);
  if constexpr (kScalesAlongK || kFeedsEpilogue) {
    StageWriter writer(params);
    EpilogueWriter epilogue(params);
    for_each_tile(params, false, [&](WorkTile tile, u32 count) {
      if constexpr (kScalesAlongK) load_stage_scales(params, side, tile, count, writer);
      if constexpr (kFeedsEpilogue) epilogue.load(tile.origin(), count % kTeams);
    });
    wait_for_words();
  }
}

FP8RT_DEVICE void produce(const MatmulParams& params, int role) {
  if (is_cluster(params)) cluster_arrive_relaxed();
  if constexpr (kGrouped) wait_until_set_up<true>(params);

  if (role < 2) {
    load_codes(params, Side(params, role));
  } else if (role == 2) {
    load_scales(params, Lhs(params));
  } else {
    load_scales(params, Rhs(params));
  }
  __syncwarp();
  if (kSplit && params.split.value > 1) cluster_wait();
}

/// Meanwhile the producers work out their first copies.
FP8RT_DEVICE void set_up_barriers(const MatmulParams& params, u32 warp) {
  if (elect_one()) {
    init_barriers(params, warp);
    if (claims_tiles(params) && warp < kQueueLength) TileQueue(params, warp).init();
    publish_barriers();
  }
  __syncwarp();
  if (is_cluster(params)) cluster_arrive_relaxed();
  named_barrier_arrive<kTile.threads()>(kBarriersSetUp);
}

template <class Store>
FP8RT_DEVICE void consume(const MatmulParams& params, Consumer consumer) {
  const Barriers barriers(params.layout);
  const int team = consumer.team();
  StageReader stages(params);
  const StageOffsets offsets(consumer);
  PromotedSum::give_first_turn(consumer);

  if constexpr (!kGrouped) prefetch_first_data(params, consumer);
  wait_until_set_up<false>(params);
  if constexpr (kGrouped) clear_unused<Store::kElementBytes>(params, consumer);
  const UniformScale scale(params);
  Store store(params, consumer);
  u32 epilogue_parity = 0;

  for_each_tile(params, false, [&](WorkTile tile, u32 count) {
    const StepRange range = tile.steps();
    const int steps = range.end - range.first;
    if constexpr (kTeams > 1) {
      if (count % kTeams != team) return stages.skip(steps);
      // A parity tells only one lap from the next, so a team may not look at the ring out of turn.
      if (count > 0) barrier_wait(barriers.turn(team), (count - 1) / kTeams % 2);
    }
    const Origin first = kGrouped ? tile.origin() : Origin{};
    if constexpr (kGrouped && kTile.team() > 1) {
      // So a group is padded to a warpgroup's rows, and not to the tile's.
      if (first.row + consumer.group_row(0) >= first.end_row) {
        PromotedSum(params, stages, offsets).sit_out(steps);
        if constexpr (kHasScaleBias) for_each_round(params, consumer, epilogue_parity, [] {});
        return;
      }
    }
    const auto all_arrived = [&] {
      if (kTeams > 1 && lane() == 0) barrier_arrive(barriers.turn(1 - team));
    };
    Totals totals;
    if constexpr (kTile.sums == Sums::fast) {
      sum_fast(totals, steps, stages, offsets, store, all_arrived);
    } else {
      PromotedSum sum(params, stages,
                      offsets.in_group(scales_shift(first), first.end_row - first.row));
      sum.run(totals, steps, all_arrived);
      if (__builtin_expect(sum.needs_repair(), false)) repair(totals, params, consumer, tile);
    }
    const bool has_whole_sums = store.reduce(totals);
    if constexpr (Store::kActivates) apply_alpha(totals, params.epilogue.alpha);

    // Even a warp that has sent its partials away must see each round out.
    if constexpr (kHasScaleBias) {
      apply_scale_bias(totals, params, consumer, epilogue_parity);
    } else if constexpr (!kScalesAlongK) {
      scale.apply(totals);
    }
    if (has_whole_sums) store.take(totals, tile.origin());
  });
  store.finish();
}

template <class Store>
FP8RT_DEVICE void run_block(const MatmulParams& params) {
  if (Store::kMayWriteFp8 && is_needless_retry(params.fp8)) return;
  // The shuffle tells the compiler that the value is the same in every lane.
  const u32 warp = __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
  if (warp / 2 == kConsumerWarps / 2 && elect_one()) prefetch_maps(Side(params, warp % 2));
  if (!kSplit && warp == kConsumerWarps + 2 && params.out.aligned && elect_one())
    prefetch_map(params.out_map);
  __syncwarp();

  constexpr bool kMovesRegisters = kTile.moves_registers(Store::kElementBytes);
  if (warp >= kConsumerWarps) {
    if constexpr (kMovesRegisters) give_up_registers<kTile.producer_registers()>();
    produce(params, warp - kConsumerWarps);
  } else {
    set_up_barriers(params, warp);
    if constexpr (kMovesRegisters) claim_registers<kConsumerRegisters>();
    consume<Store>(params, {warp});
  }
}

}  // namespace fp8rt::sm90
