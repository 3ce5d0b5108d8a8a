// How a cast gets its multipliers, writes its scales and records its amax.
#pragma once

#include "common/convert.cuh"
#include "common/reduce.cuh"
#include "common/replay_counter.h"
#include "common/scaler_state.h"
#include "portable/quantize.h"
#include "portable/vectors.cuh"

namespace fp8rt::portable {

/// This block's place among those that quantize one tensor. By default they are the whole grid.
struct Peers {
  bool is_first = (blockIdx.x | blockIdx.y) == 0;
  u32 count = gridDim.x * gridDim.y;
};

/// Nothing else uses the counter, so it has left L2 since the last replay.
FP8RT_DEVICE void prefetch_replay_counter(const CastScaler& scaler) {
  if (scaler.replay_counter != 0 && threadIdx.x == 0) prefetch(scaler.replay_counter);
}

/// The last thing that each block of a cast does.
FP8RT_DEVICE void count_replay(const CastScaler& scaler, const Peers& peers = {}) {
  if (!scaler.ends_replay || threadIdx.x != 0) return;
  atomic_add(scaler.replay_counter,
             peers.is_first ? ReplayCounter::kOneReplay - (peers.count - 1) : 1);
}

/// What a block reads of a scaler, if that is delayed. Make it before the loads of x begin, or the
/// compiler may wait for those first, and the block then takes two round trips.
///
/// Another stream may be changing the state, so one thread reads it for all. A block's threads then
/// agree about which barriers to pass, and blocks that disagree cannot hang.
class DelayedState {
 public:
  FP8RT_DEVICE explicit DelayedState(const CastScaler& scaler) : scaler_(scaler) {
    if (scaler.source != ScaleSource::delayed || threadIdx.x != 0) return;
    load_now(multiplier_, scaler.state + kStateMultiplier * sizeof(float));
    load_now(frozen_, scaler.state + kStateFrozen * sizeof(float));
    if (scaler.replay_counter == 0) return;
    load_now(pending_, scaler.state + kStatePending * sizeof(float));
    load_now(newest_, scaler.state + kStateHistory * sizeof(float));
    load_now(counter_.progress, scaler.replay_counter);
    load_now(counter_.mark, scaler.replay_counter + sizeof(u64));
  }

  /// Only the first thread knows.
  FP8RT_DEVICE bool is_frozen() const { return float_of(frozen_) != 0; }

  /// 0 if the tensor's own amax must stand in for the history. Every thread calls it.
  FP8RT_DEVICE float multiplier(const Peers& peers = {}) const {
    bool is_stale = scaler_.stale;
    if (is_replayed()) {
      is_stale = replay().is_stale();
      if (peers.is_first) store_mark(pending_ == 0);
    }
    return float_of(broadcast(is_stale && !is_frozen() ? 0 : multiplier_));
  }

  /// Takes the amax that stood in.
  FP8RT_DEVICE void compare_with(float amax) const {
    if (is_replayed() && bits_of(amax) == newest_) store_mark(true);
  }

 private:
  FP8RT_DEVICE bool is_replayed() const { return scaler_.replay_counter != 0 && threadIdx.x == 0; }

  FP8RT_DEVICE Replay replay() const {
    return {counter_, fingerprint_of(multiplier_, frozen_, newest_), scaler_.stale != 0};
  }

  FP8RT_DEVICE void store_mark(bool is_current) const {
    global<ReplayCounter>(scaler_.replay_counter).mark = replay().mark(is_current);
  }

  const CastScaler& scaler_;
  // The bits of the state's values.
  u32 multiplier_ = 0;
  u32 frozen_ = 0;
  u32 pending_ = 0;
  u32 newest_ = 0;
  ReplayCounter counter_{};
};

/// The one scale of a whole tensor, if it has one. All of a block's threads make each call
/// together. Start the loads of x first, to hide the wait for `state`.
class TensorScale {
 public:
  FP8RT_DEVICE TensorScale(const CastScaler& scaler, const DelayedState& state,
                           const Peers& peers = {})
      : scaler_(scaler) {
    if (is_fixed()) multiplier_ = stored_scale();
    if (!records()) return;
    multiplier_ = state.multiplier(peers);
    is_frozen_ = state.is_frozen();
  }

  /// With what a DelayedState gave.
  FP8RT_DEVICE TensorScale(const CastScaler& scaler, float multiplier, bool is_frozen)
      : scaler_(scaler), multiplier_(multiplier), is_frozen_(is_frozen) {}

  /// Whether the scaler is dynamic, unseeded or stale.
  FP8RT_DEVICE bool needs_amax() const { return !is_fixed() && multiplier_ == 0; }

  /// Once, before `multiplier` or `scale`.
  FP8RT_DEVICE void settle(float amax) {
    if (is_fixed()) multiplier_ = 1 / (multiplier_ != 0 ? multiplier_ : scaler_.static_scale);
    if (!needs_amax()) return;
    multiplier_ = multiplier_for(amax, scaler_.ceiling, scaler_.power_of_two);
    // Reading it again spares the usual path its registers.
    if (scaler_.replay_counter != 0) DelayedState(scaler_).compare_with(amax);
  }

  /// The same, by the amaxes that the launch was given.
  FP8RT_DEVICE void settle() {
    if (scaler_.source != ScaleSource::blocks) settle(needs_amax() ? block_max(given_amax()) : 0);
  }

  /// This thread's share of them.
  FP8RT_DEVICE float given_amax() const {
    float amax = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < scaler_.amax_count; i += blockDim.x) {
      amax = fmaxf(amax, supplied_amax((&global<float>(scaler_.amaxes))[i]));
    }
    return amax;
  }

  FP8RT_DEVICE float multiplier() const { return multiplier_; }

  FP8RT_DEVICE float scale() const {
    if (!is_fixed()) return 1 / multiplier_;
    return stored_scale() != 0 ? stored_scale() : scaler_.static_scale;
  }

  /// For one thread of the grid.
  FP8RT_DEVICE void write(const View& scales) const {
    if (scales.rows != 0) store_scale(scales, 0, 0, scale());
  }

  FP8RT_DEVICE bool records() const { return scaler_.source == ScaleSource::delayed; }

  /// Takes the amax of what this thread has read.
  FP8RT_DEVICE void record(float amax) const {
    amax = block_max(scaler_.amax_is_supplied ? given_amax() : amax);
    if (threadIdx.x == 0 && !is_frozen_) {
      atomic_max(scaler_.state + kStatePending * sizeof(float), amax);
    }
  }

 private:
  FP8RT_DEVICE bool is_fixed() const { return scaler_.source == ScaleSource::fixed; }
  FP8RT_DEVICE float stored_scale() const { return (&global<float>(scaler_.state))[kStateScale]; }

  const CastScaler& scaler_;
  float multiplier_ = 0;
  bool is_frozen_ = false;  ///< Only the first thread knows.
};

/// The multiplier of the block in which (row, col) lies. `own_amax` serves if the output has no
/// table of amaxes. One thread of each block `is_first`, and writes its scale.
FP8RT_DEVICE float block_multiplier(const CastScaler& scaler, const CastOutput& out, i64 row,
                                    i64 col, float own_amax, bool is_first) {
  const i64 down = block_index(row, out.block.down);
  const i64 across = block_index(col, out.block.across);
  if (!out.scales.contains(down, across)) return 1;
  const float amax = out.amaxes.rows == 0
                         ? own_amax
                         : supplied_amax(global<float>(out.amaxes.at<sizeof(float)>(down, across)));
  const float multiplier = multiplier_for(amax, scaler.ceiling, scaler.power_of_two);
  if (is_first) store_scale(out.scales, down, across, 1 / multiplier);
  return multiplier;
}

}  // namespace fp8rt::portable
