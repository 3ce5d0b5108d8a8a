// The matmul's compile-time options as constants, and where a thread stands in its block.
#pragma once

#include "common/scale_product.cuh"
#include "sm90/matmul.h"
#include "sm90/ptx.cuh"

namespace fp8rt::sm90 {

#ifdef FP8RT_GROUPED
constexpr bool kGrouped = true;
#else
constexpr bool kGrouped = false;
#endif
constexpr Tile kTile{FP8RT_ROWS,       FP8RT_COLS,
                     FP8RT_K,          Schedule{FP8RT_SCHEDULE},
                     Sums{FP8RT_SUMS}, FP8RT_TRANSPOSED != 0,
                     kGrouped};
constexpr Epilogue kEpilogue{FP8RT_EPILOGUE};

constexpr int kRows = kTile.rows;
constexpr int kCols = kTile.cols;
constexpr int kLongerSide = kRows > kCols ? kRows : kCols;
constexpr int kDepth = kTile.k;
constexpr int kFragments = kTile.fragments();
constexpr int kTeams = kTile.teams();
constexpr int kTeamWarps = kTile.team() * 4;
constexpr int kConsumerWarps = kTeams * kTeamWarps;
constexpr int kStageBytes = kTile.stage_bytes();
constexpr int kStageScales = kTile.stage_scales();
constexpr int kFirstRhsScale = kTile.first_rhs_scale();
constexpr int kScaleSpan = kTile.scale_span();
constexpr bool kSplit = kTile.schedule == Schedule::split;
constexpr bool kTransposed = kTile.transposed;
static_assert(!kGrouped || (!kTransposed && !kSplit && kDepth == kScaleBlock));
constexpr bool kHasScaleBias = kEpilogue != Epilogue::plain;
constexpr bool kTakesResidual = kSplit || kEpilogue == Epilogue::full;
constexpr bool kScalesAlongK = kTile.scales_along_k();

/// One thread's share of a tile, laid out as wgmma.cuh says.
using Totals = float[kFragments][kCols / 2];

FP8RT_DEVICE int lane() { return threadIdx.x % kWarpSize; }

FP8RT_DEVICE void sync_consumers() {
  named_barrier_sync<kConsumerWarps * kWarpSize>(kAllConsumers);
}

struct Consumer {
  u32 warp;

  FP8RT_DEVICE int team() const { return kTeams == 1 ? 0 : warp / kTeamWarps; }
  /// Its warpgroup's number within the team.
  FP8RT_DEVICE int group() const { return warp % kTeamWarps / 4; }
  /// The tile row at which this warpgroup's, or this warp's, part of a fragment starts.
  FP8RT_DEVICE int group_row(int fragment) const {
    return (group() * kFragments + fragment) * kMmaRows;
  }
  FP8RT_DEVICE int warp_row(int fragment) const { return group_row(fragment) + warp % 4 * 16; }
  /// The tile row and column of totals[fragment][index].
  FP8RT_DEVICE int row(int fragment, int index) const {
    return warp_row(fragment) + index / 2 % 2 * 8 + lane() / 4;
  }
  static FP8RT_DEVICE int col(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }
};

/// From an array in shared memory with a value for each column, the two that serve totals `first`
/// to `first` + 3.
FP8RT_DEVICE float2 column_pair(const float* values, int first) {
  return *reinterpret_cast<const float2*>(values + Consumer::col(first));
}

FP8RT_DEVICE float of_pair(float2 pair, int index) { return index % 2 == 0 ? pair.x : pair.y; }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

/// A loop whose index can be a template argument.
template <int Count, int Index = 0, class Body>
FP8RT_DEVICE void unrolled(Body body) {
  if constexpr (Index < Count) {
    body(Constant<Index>{});
    unrolled<Count, Index + 1>(body);
  }
}

/// Adds this lane's share of some scales. It takes no pointer: where the main loop carries one,
/// NVRTC 13.0 may never finish inferring its address space.
template <int Count>
FP8RT_DEVICE void add_share(ScaleRange& range, SharedAddress scales) {
  constexpr int kInFours = Count / (4 * kWarpSize) * 4 * kWarpSize;
#pragma unroll
  for (int first = 0; first < kInFours; first += 4 * kWarpSize) {
    const float4 four = load_four_floats(scales + 4 * (first + 4 * lane()));
    range.add(four.x).add(four.y).add(four.z).add(four.w);
  }
#pragma unroll
  for (int first = kInFours; first < Count; first += kWarpSize) {
    range.add(load_float(scales + 4 * min(first + lane(), Count - 1)));
  }
}

/// Calls body(fragment, index) for each of a thread's totals.
template <class Body>
FP8RT_DEVICE void for_each_total(Body body) {
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
    for (int index = 0; index < kCols / 2; ++index) body(fragment, index);
  }
}

}  // namespace fp8rt::sm90
