// Sums a tile over K: load a stage, multiply, promote.
#pragma once

#include "common/scale_product.cuh"
#include "mma/feed.cuh"
#include "mma/widen.cuh"

namespace fp8rt::mma {

constexpr int kSlices = kRowBytes / kSliceBytes;
/// Whether a step's sums meet float32 scales as they are promoted.
constexpr bool kScalesSteps = kTile.sums == Sums::scaled;

/// A warp's fragments of one slice of a stage.
struct Slice {
  Fragment lhs[kFragmentsDown];
  Fragment rhs[kFragmentsAcross];

  Slice() = default;

  FP8RT_DEVICE Slice(const Stage& stage, int index) {
    // The swizzle is the same in every fragment, so they are at fixed distances from the first.
    const u32 byte = index * kSliceBytes;
    unrolled<kFragmentsAcross>([&](int across) {
      const Panel panel = stage.rhs.below(across * kSide);
      rhs[across] = read_fragment<Role::rhs>(panel, fragment_col(0), byte);
    });
    unrolled<kFragmentsDown>([&](int down) {
      const Panel panel = stage.lhs.below(down * kWarpsDown * kSide);
      lhs[down] = read_fragment<Role::lhs>(panel, fragment_row(0), byte);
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
        if constexpr (kScalesSteps && kWeightOnly) {
          total = fmaf(sum * kGain, stage.rhs.scales[fragment_col(across) + sum_col(index)], total);
        } else if constexpr (kScalesSteps) {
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
  if constexpr (kScalesSteps && !kWeightOnly) {
    // The rhs's scales follow the lhs's.
    ScaleRange range;
    unrolled<ceil_div(kRows + kCols, kWarpSize)>([&](int pass) {
      range.add(stage.lhs.scales[(pass * kWarpSize + threadIdx.x % kWarpSize) % (kRows + kCols)]);
    });
    if (warp_max(range.is_extreme() ? 1.0F : 0.0F) != 0) return add_sums<true>(stage, sums, totals);
  }
  add_sums<false>(stage, sums, totals);
}

/// Whether any of four e8m0 scales lies outside [2^-63, 2^48]. The product of two inside and of
/// kGain is a normal float32.
FP8RT_DEVICE bool has_extreme_exponent(u32 four) {
  const u32 is_small = ~(four | four << 1);
  const u32 is_large = four & ((four & 0x7F7F7F7F) + 0x50505050);
  return ((is_small | is_large) & 0x80808080) != 0;
}

/// Multiplies one block of MXFP8, and promotes it. Without `Careful`, no scale is extreme.
template <bool Careful>
FP8RT_DEVICE void add_block(const Stage& stage, int block, Totals& totals) {
  constexpr int kBlockSlices = ceil_div(kSlices, kStepBlocks);
  Slice slices[kBlockSlices];
  unrolled<kBlockSlices>([&](int part) { slices[part] = {stage, block * kBlockSlices + part}; });
  const auto scale_of = [&](const Panel& panel, u32 row) {
    const u32 exponent = panel.exponent(row, block);
    return float_of(Careful ? e8m0_bits(exponent) : exponent << 23);
  };
  unrolled<kFragmentsDown>([&](int down) {
    unrolled<kFragmentsAcross>([&](int across) {
      float sums[kLaneSums]{};
      for (const Slice& slice : slices) multiply(slice.lhs[down], slice.rhs[across], sums);
      unrolled<kLaneSums>([&](int index) {
        const float sum = Careful ? sums[index] * kGain : sums[index];
        const float of_col =
            scale_of(stage.rhs, fragment_col(across) + sum_col(index)) * (Careful ? 1 : kGain);
        float& total = totals[down][across][index];
        if constexpr (kWeightOnly) {
          total = fmaf(sum, of_col, total);
        } else {
          const float of_row = scale_of(stage.lhs, fragment_row(down) + sum_row(index));
          total = scaled_sum<Careful>(sum, of_row, of_col, total);
        }
      });
    });
  });
}

/// A step of MXFP8, for an instruction that takes no scales.
FP8RT_DEVICE void add_blocks(const Stage& stage, Totals& totals) {
  // The rhs's scales follow the lhs's.
  constexpr int kWords = ((kWeightOnly ? 0 : kRows) + kCols) * kStepBlocks / 4;
  const float* words = kWeightOnly ? stage.rhs.scales : stage.lhs.scales;
  bool is_extreme = false;
  unrolled<ceil_div(kWords, kWarpSize)>([&](int pass) {
    is_extreme |= has_extreme_exponent(bits_of(words[(pass * kWarpSize + lane()) % kWords]));
  });
  // Unrolled, these loops would read several blocks ahead, and spill.
  if (warp_max(is_extreme ? 1.0F : 0.0F) != 0) {
#pragma unroll 1
    for (int block = 0; block < kStepBlocks; ++block) add_block<true>(stage, block, totals);
  } else {
#pragma unroll 1
    for (int block = 0; block < kStepBlocks; ++block) add_block<false>(stage, block, totals);
  }
}

constexpr bool kPromotesBlocks = kIsMx && !kIsBlockScaled;

/// A step's last slice waits in registers until after the next barrier, when it gives the tensor
/// cores work while every warp reads fragments. Scales along K must meet their own step's sums.
constexpr bool kCarriesSlice = kMayCarrySlice && !kScalesSteps && !kPromotesBlocks;

/// Multiplies the `full` stage, and refills the one that was multiplied last.
FP8RT_DEVICE void take_step(Feeder& feeder, const Stage& full, const Stage& spent, Slice& carried,
                            Totals& sums) {
  // All at once, the transfers would hold up the reads of fragments.
  constexpr bool kSpreads = kUnrollsSlices && kTransfersMaySpread && !kPromotesBlocks;
  constexpr int kPieces = kTransfersInRegisters ? kSlices : ceil_div(kSlices, 2);
  wait_for_transfers<kStages == 1 ? 0 : kStages - 2>();
  sync_block();
  if constexpr (!kSpreads) feeder.fill(spent);
  if constexpr (kStages == 1) sync_block();
  if constexpr (kPromotesBlocks) return add_blocks(full, sums);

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
    if constexpr (kPromotes && !kPromotesBlocks) {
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
