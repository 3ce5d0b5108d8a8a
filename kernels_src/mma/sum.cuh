// Sums a tile over K: load a stage, multiply, promote.
#pragma once

#include "common/scale_product.cuh"
#include "mma/feed.cuh"
#include "mma/widen.cuh"

namespace fp8rt::mma {

constexpr int kSlices = kRowBytes / kSliceBytes;

/// A warp's fragments of one slice of a stage.
struct Slice {
  Fragment lhs[kFragmentsDown];
  Fragment rhs[kFragmentsAcross];

  Slice() = default;

  FP8RT_DEVICE Slice(const Stage& stage, int index) {
    // The swizzle is the same in every fragment, so the others are at fixed distances.
    const u32 byte = index * kSliceBytes;
    const u8* first_lhs = fragment_place(Role::lhs, stage.lhs, fragment_row(0), byte);
    const u8* first_rhs = fragment_place(Role::rhs, stage.rhs, fragment_col(0), byte);
    unrolled<kFragmentsAcross>([&](int across) {
      rhs[across] = read_fragment<Role::rhs>(first_rhs + across * kSide * kRowBytes);
    });
    unrolled<kFragmentsDown>([&](int down) {
      lhs[down] = read_fragment<Role::lhs>(first_lhs + down * kWarpsDown * kSide * kRowBytes);
    });
  }

  FP8RT_DEVICE void add_product_to(Totals& sums) const {
    unrolled<kFragmentsDown>([&](int down) {
      unrolled<kFragmentsAcross>(
          [&](int across) { multiply(lhs[down], rhs[across], sums[down][across]); });
    });
  }
};

template <bool Careful>
FP8RT_DEVICE void add_sums(const Stage& stage, const Totals& sums, Totals& totals) {
  unrolled<kFragmentsDown>([&](int down) {
    unrolled<kFragmentsAcross>([&](int across) {
      unrolled<kLaneSums>([&](int index) {
        const float sum = sums[down][across][index];
        float& total = totals[down][across][index];
        if constexpr (kScalesAlongK && kWeightOnly) {
          total = fmaf(sum * kGain, stage.rhs.scales[fragment_col(across) + sum_col(index)], total);
        } else if constexpr (kScalesAlongK) {
          total = scaled_sum<Careful>(
              sum * kGain, stage.lhs.scales[fragment_row(down) + sum_row(index)],
              stage.rhs.scales[fragment_col(across) + sum_col(index)], total);
        } else {
          total += sum;
        }
      });
    });
  });
}

FP8RT_DEVICE void promote(const Stage& stage, const Totals& sums, Totals& totals) {
  if constexpr (kScalesAlongK && !kWeightOnly) {
    // The rhs's scales follow the lhs's.
    ScaleRange range;
    unrolled<ceil_div(kRows + kCols, kWarpSize)>([&](int pass) {
      range.add(stage.lhs.scales[(pass * kWarpSize + threadIdx.x % kWarpSize) % (kRows + kCols)]);
    });
    if (warp_max(range.is_extreme() ? 1.0F : 0.0F) != 0) return add_sums<true>(stage, sums, totals);
  }
  add_sums<false>(stage, sums, totals);
}

/// A step's last slice waits in registers until after the next barrier, when it gives the tensor
/// cores work while every warp reads fragments. Scales along K must meet their own step's sums.
constexpr bool kCarriesSlice = kMayCarrySlice && !kScalesAlongK;

/// Multiplies the `full` stage, and refills the one that was multiplied last.
FP8RT_DEVICE void take_step(Feeder& feeder, const Stage& full, const Stage& spent, Slice& carried,
                            Totals& sums) {
  // All at once, the transfers would hold up the reads of fragments.
  constexpr bool kSpreads = kUnrollsSlices && kTransfersMaySpread;
  constexpr int kPieces = kTransfersInRegisters ? kSlices : ceil_div(kSlices, 2);
  wait_for_transfers<kStages == 1 ? 0 : kStages - 2>();
  sync_block();
  if constexpr (!kSpreads) feeder.fill(spent);
  if constexpr (kStages == 1) sync_block();

  constexpr int kAtOnce = kUnrollsSlices ? kSlices : 1;
#pragma unroll kAtOnce
  for (int index = 0; index < kSlices; ++index) {
    if constexpr (kCarriesSlice) carried.add_product_to(sums);
    const Slice slice(full, index);
    if (kSpreads && index < kPieces) feeder.fill<kPieces>(spent, index);
    if constexpr (!kCarriesSlice) slice.add_product_to(sums);
    carried = slice;
  }
}

/// Adds this team's steps to `totals`. Every team takes equally many, since they share barriers.
FP8RT_DEVICE void sum_tile(const MatmulParams& params, Corner corner, u8* shared, Totals& totals) {
  Feeder feeder(params, corner, Stage::of_team(shared, 0));
#pragma unroll 1
  for (int index = kTransfersInRegisters ? 0 : 1; index < kStages - 1; ++index) {
    feeder.fill(Stage::of_team(shared, index));
  }

  Slice carried{};
  u32 spent = kStages - 1;
#pragma unroll 1
  for (u32 k = 0; k < params.k; k += kRoundDepth) {
    const u32 full = spent == kStages - 1 ? 0 : spent + 1;
    const Stage stage = Stage::of_team(shared, full);
    if constexpr (kPromotes) {
      Totals sums{};
      take_step(feeder, stage, Stage::of_team(shared, spent), carried, sums);
      promote(stage, sums, totals);
    } else {
      take_step(feeder, stage, Stage::of_team(shared, spent), carried, totals);
    }
    spent = full;
  }
  if constexpr (kCarriesSlice) carried.add_product_to(totals);
  wait_for_transfers<0>();
}

}  // namespace fp8rt::mma
