// A consumer's walk along K.
#pragma once

#include "sm90/pipeline.cuh"

namespace fp8rt::sm90 {

/// Where a warpgroup's operands, and a thread's scales, lie in a stage. The shuffles hide how they
/// were found, or ptxas would find them again between every two instructions.
struct StageOffsets {
  u32 lhs_offset;
  u32 scales_row;
  u32 last_scales_row = 0;
  u32 turn;  ///< The barrier at which it waits for its turn at the tensor cores.

  FP8RT_DEVICE explicit StageOffsets(Consumer consumer)
      : lhs_offset(kTile.team() == 1 ? 0
                                     : __shfl_sync(~0U, consumer.group_row(0) * kDepth >> 4, 0)),
        scales_row(kScalesAlongK ? __shfl_sync(~0U, consumer.row(0, 0), lane()) : 0),
        turn(kScalesAlongK ? __shfl_sync(~0U, kFirstTurn + consumer.group(), lane()) : 0) {}

  /// For a tile of a group that has `rows` left, and whose scales start `shift` into the stage's.
  FP8RT_DEVICE StageOffsets in_group(int shift, int rows) const {
    StageOffsets offsets = *this;
    offsets.scales_row += shift;
    offsets.last_scales_row = shift + rows - 1;
    return offsets;
  }

  /// What follows a group may be anything, and an extreme scale there would start a repair.
  FP8RT_DEVICE u32 scale_of(int fragment, int half) const {
    const u32 row = scales_row + fragment * kMmaRows + half * 8;
    return kGrouped ? min(row, last_scales_row) : row;
  }

  FP8RT_DEVICE u64 lhs(Descriptor stage, int fragment, int k) const {
    return (stage + lhs_offset).at(fragment * kMmaRows, k);
  }
};

// ---- With fast accumulation, the sums stay in the tensor cores' accumulator. ----

/// Returns the stage that it used.
template <bool First>
FP8RT_DEVICE u32 issue_stage(Totals& totals, StageReader& stages, StageOffsets offsets) {
  const u32 used = stages.current();
  const Descriptor stage = stages.descriptor();
  stages.wait();
  mma_begin();
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaK) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      Mma<kCols>::run(totals[fragment], offsets.lhs(stage, fragment, k), stage.at(kRows, k),
                      !First || k > 0);
    }
  }
  mma_commit();
  stages.advance();
  return used;
}

/// One stage's instructions stay in flight while the next one's are issued, and meanwhile the last
/// tile leaves. `all_arrived` is called once the last stage has been waited for.
template <class Store, class Callback>
FP8RT_DEVICE void sum_fast(Totals& totals, int steps, StageReader& stages, StageOffsets offsets,
                           Store& store, Callback all_arrived) {
  // The first stands apart so that the compiler sees that it needs nothing of the last totals.
  u32 previous = issue_stage<true>(totals, stages, offsets);
  const auto take_step = [&] {
    const u32 current = issue_stage<false>(totals, stages, offsets);
    mma_wait<1>();
    stages.release(previous);
    previous = current;
  };

  int step = 1;
  if constexpr (Store::kLateParts > 0) {
    if (store.holds_tile()) {
      unrolled<Store::kLateParts>([&](auto part) {
        if (step++ < steps) take_step();
        store.store_late(part);
      });
    }
  }
#pragma unroll 1
  for (; step < steps; ++step) take_step();

  all_arrived();
  mma_wait<0>();
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) pin<kCols / 2>(totals[fragment]);
  stages.release(previous);
}

// ---- Otherwise each stage's sums are promoted to float32 totals, piece by piece. ----
//
// While one consumer does that, the other's piece keeps the tensor cores busy, but only just. So
// the way from a piece's last sum to the next one's first instruction is kept as short as it can
// be.

constexpr int kPieceCols = kTile.piece_cols();
constexpr int kPiecesAcross = kCols / kPieceCols;
constexpr int kPieces = kFragments * kPiecesAcross;

/// The part of a stage's product that is promoted at one time.
template <int Number>
struct Piece {
  static constexpr bool kIsLast = Number == kPieces - 1;
  static constexpr int kFragment = Number / kPiecesAcross;
  static constexpr int kFirst = Number % kPiecesAcross * kPieceCols;
};

class PromotedSum {
 public:
  FP8RT_DEVICE PromotedSum(const MatmulParams& params, StageReader& stages, StageOffsets offsets)
      : params_(params), stages_(stages), offsets_(offsets) {}

  /// Once, before the first tile.
  static FP8RT_DEVICE void give_first_turn(Consumer consumer) {
    if (kTakesTurns && consumer.group() == 1) give_turn(kFirstTurn);
  }

  /// `all_arrived` is called once the last stage has been waited for.
  template <class Callback>
  FP8RT_DEVICE void run(Totals& totals, int steps, Callback all_arrived) {
    stage_ = stages_.descriptor();
    if constexpr (kTile.double_buffers()) {
      run_double_buffered(totals, steps);
    } else if constexpr (kScalesAlongK) {
      run_staggered(totals, steps, all_arrived);
    } else {
      for_each_total([&](int fragment, int index) { totals[fragment][index] = 0; });
      run_by_stage(totals, steps, all_arrived);
    }
  }

  /// For a consumer that has no rows in this tile. It still owes the others its stages and turns.
  FP8RT_DEVICE void sit_out(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      stages_.wait();
      for (int piece = 0; piece < kPieces && kTakesTurns; ++piece) {
        named_barrier_sync<2 * kWarpgroupThreads>(offsets_.turn);
        give_turn(offsets_.turn ^ 1);
      }
      stages_.release(stages_.current());
      stages_.advance();
    }
  }

  /// After `run`, for the whole warp.
  FP8RT_DEVICE bool needs_repair() const {
    if constexpr (!kScalesAlongK) return false;
    const ScaleRange all_rhs = kTile.sums == Sums::blocks
                                   ? rhs_range_
                                   : ScaleRange{__reduce_min_sync(~0U, rhs_range_.below_least),
                                                __reduce_max_sync(~0U, rhs_range_.most)};
    return __any_sync(~0U, lhs_range_.may_leave_range(all_rhs));
  }

 private:
  using First = Piece<0>;
  using Last = Piece<kPieces - 1>;

  /// A consumer that is back before the other's piece has finished shares the tensor cores with
  /// it. Both then finish together, and leave the cores idle while both promote. Two pieces with
  /// many scales each are never back so soon.
  static constexpr bool kTakesTurns = kScalesAlongK && kTile.team() == 2 && kDepth == 4 * kMmaK &&
                                      (kPieces == 1 || kScaleSpan == kScaleBlock);

  static FP8RT_DEVICE void give_turn(u32 turn) {
    named_barrier_arrive<2 * kWarpgroupThreads>(turn);
  }

  template <class Callback>
  FP8RT_DEVICE void run_by_stage(Totals& totals, int steps, Callback all_arrived) {
    bool arrived = false;
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      if (!arrived) stages_.wait();
      if (kTeams > 1 && left == 1) all_arrived();
      issue<First>(false);
      reach_last_piece(totals);
      arrived = stages_.has_arrived();
      promote<Last>(totals);
    }
  }

  /// Scales leave no time for the loop's own branch, so that is taken with a piece in flight.
  template <class Callback>
  FP8RT_DEVICE void run_staggered(Totals& totals, int steps, Callback all_arrived) {
    stages_.wait();
    start_stage(false);
    for_each_total([&](int fragment, int index) { totals[fragment][index] = 0; });
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      reach_last_piece(totals);
      // With a single piece this would be a whole step too soon to wait for the next stage.
      if (kPieces > 1) stages_.wait();
      const bool arrived = kPieces > 1 || stages_.has_arrived();
      promote<Last>(totals);
      if (!arrived) stages_.wait();
      start_stage(false_to_all_but_compiler(), kPieces > 1);
    }
    all_arrived();
    reach_last_piece(totals);
    promote<Last>(totals);
    if (kPieces > 1) note_scales();
  }

  /// Reads of shared memory are slow beside wgmma's, so a single piece's scales come before it.
  FP8RT_DEVICE void start_stage(bool keeps_sums, bool notes_scales = false) {
    if constexpr (kPieces == 1) {
      used_ = stages_.current();
      read_scales();
    }
    issue<First>(keeps_sums, notes_scales);
  }

  /// A narrow tile's step takes less time than waiting for it and promoting it. So the next step's
  /// instructions are queued first, into the other buffer.
  FP8RT_DEVICE void run_double_buffered(Totals& totals, int steps) {
    const auto leave_stage = [&] {
      used_ = stages_.current();
      if constexpr (kScalesAlongK) read_scales();
      stages_.advance();
    };
    const auto take_step = [&](auto buffer) {
      leave_stage();
      stage_ = stages_.descriptor();
      stages_.wait();
      issue<First, buffer.value>(false_to_all_but_compiler());
      if constexpr (kScalesAlongK) note_scales();
      promote<First, 1 - buffer.value, 1>(totals);
    };
    const auto finish = [&](auto buffer) {
      leave_stage();
      if constexpr (kScalesAlongK) note_scales();
      promote<First, buffer.value>(totals);
    };
    stages_.wait();
    issue<First>(false);
    for_each_total([&](int fragment, int index) { totals[fragment][index] = 0; });
    int left = steps - 1;
#pragma unroll 1
    for (; left >= 2; left -= 2) {
      take_step(Constant<1>{});
      take_step(Constant<0>{});
    }
    if (left == 0) return finish(Constant<0>{});
    take_step(Constant<1>{});
    finish(Constant<1>{});
  }

  /// Told that a piece starts afresh, the compiler would start it in new registers while the last
  /// is still being promoted, and spill.
  FP8RT_DEVICE bool false_to_all_but_compiler() const { return params_.steps < 0; }

  template <class P, int Buffer = 0>
  FP8RT_DEVICE void issue(bool keeps_sums, bool notes_scales = false) {
    if constexpr (kTakesTurns) named_barrier_sync<2 * kWarpgroupThreads>(offsets_.turn);
    mma_begin();
#pragma unroll
    for (int k = 0; k < kDepth; k += kMmaK) {
      Mma<kPieceCols>::run(sums_[Buffer], offsets_.lhs(stage_, P::kFragment, k),
                           stage_.at(kRows + P::kFirst, k), k > 0 || keeps_sums);
      if (kTakesTurns && k == kMmaK) mma_commit();
      if (notes_scales && k == 0) note_scales();
    }
    mma_commit();
    if constexpr (kTakesTurns) {
      // Half way through, so that the other's instructions are queued when these end.
      mma_wait<1>();
      give_turn(offsets_.turn ^ 1);
    }
  }

  /// Goes from a stage's first piece in flight to its last, and moves on to the next stage.
  FP8RT_DEVICE void reach_last_piece(Totals& totals) {
    used_ = stages_.current();
    if constexpr (kScalesAlongK && kPieces > 1) read_scales();
    if constexpr (kScalesAlongK && kPieces == 1) note_scales();
    unrolled<kPieces - 1>([&](auto number) {
      promote<Piece<number.value>>(totals);
      issue<Piece<number.value + 1>>(false_to_all_but_compiler());
    });
    stages_.advance();
    stage_ = stages_.descriptor();
    stage_.pin();
  }

  FP8RT_DEVICE const float* scales() const {
    return shared_at<float>(stage_scales(params_.layout, used_));
  }

  /// As many as are few enough to hold.
  FP8RT_DEVICE void read_scales() {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      by_row_[i / 2][i % 2] = scales()[offsets_.scale_of(i / 2, i % 2)];
    }
    if constexpr (kTile.sums == Sums::blocks) {
#pragma unroll
      for (int span = 0; span < kCols / kScaleSpan; ++span)
        by_span_[span] = scales()[kFirstRhsScale + span];
    } else {
      add_share<kCols>(rhs_range_,
                       shared_base() + stage_scales(params_.layout, used_) + 4 * kFirstRhsScale);
    }
  }

  /// Of the stage whose scales were last read. It is called where the warp only waits.
  FP8RT_DEVICE void note_scales() {
    for (const auto& pair : by_row_) lhs_range_.add(pair[0]).add(pair[1]);
    if constexpr (kTile.sums == Sums::blocks) {
      // Between them, these reach every block that the tile touches.
      rhs_range_.add(by_span_[0]).add(by_span_[(kCols - 1) / kScaleSpan]);
      if constexpr (kCols > kScaleBlock) rhs_range_.add(by_span_[kScaleBlock / kScaleSpan]);
    }
  }

  /// Waits for a piece and adds it to the totals. The stage is released after its last read.
  template <class P, int Buffer = 0, int LaterPieces = 0>
  FP8RT_DEVICE void promote(Totals& totals) {
    float* sums = sums_[Buffer];
    // A release can overtake the reads of scales, and TMA would then replace them too soon.
    if (P::kIsLast && kTile.sums == Sums::blocks) fence_for_copy_engine();
    mma_wait<LaterPieces>();
    pin<kPieceCols / 2>(sums);
    if (P::kIsLast && kTile.sums != Sums::rows) stages_.release(used_);

    float* into = totals[P::kFragment] + P::kFirst / 2;
#pragma unroll
    for (int first = 0; first < kPieceCols / 2; first += 4) {
      float2 by_col{};
      if constexpr (kTile.sums == Sums::rows) {
        by_col = column_pair(scales() + kFirstRhsScale + P::kFirst, first);
      } else if constexpr (kTile.sums == Sums::blocks) {
        by_col.x = by_col.y = by_span_[(P::kFirst + 2 * first) / kScaleSpan];
      }
#pragma unroll
      for (int index = first; index < first + 4; ++index) {
        if constexpr (kScalesAlongK) {
          into[index] = scaled_sum<false>(sums[index], by_row_[P::kFragment][index / 2 % 2],
                                          of_pair(by_col, index), into[index]);
        } else {
          into[index] += sums[index];
        }
      }
    }
    pin<kPieceCols / 2>(into);

    if (P::kIsLast && kTile.sums == Sums::rows) {
      fence_for_copy_engine();
      stages_.release(used_);
    }
  }

  const MatmulParams& params_;
  StageReader& stages_;
  StageOffsets offsets_;
  Descriptor stage_{0};
  u32 used_;  ///< The stage that `sums_` come from.
  ScaleRange lhs_range_;
  ScaleRange rhs_range_;
  float sums_[kTile.double_buffers() ? 2 : 1][kPieceCols / 2];
  float by_row_[kFragments][2];
  float by_span_[kTile.sums == Sums::blocks ? kCols / kScaleSpan : 1];
};

}  // namespace fp8rt::sm90
