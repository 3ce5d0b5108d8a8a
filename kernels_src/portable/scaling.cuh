// How a cast gets its multipliers, writes its scales and records its amax.
#pragma once

#include "common/convert.cuh"
#include "common/reduce.cuh"
#include "common/scaler_state.h"
#include "portable/quantize.h"
#include "portable/vectors.cuh"

namespace fp8rt::portable {

/// A delayed scaler's multiplier, or 0 if the tensor's own amax must stand in for its history.
///
/// Another stream may be changing the state, so one thread reads it for all. A block's threads then
/// agree about which barriers to pass, and blocks that disagree cannot hang.
FP8RT_DEVICE float delayed_multiplier(const CastScaler& scaler, bool& is_frozen) {
  float multiplier = 0;
  if (threadIdx.x == 0) {
    const float* state = &global<float>(scaler.state);
    multiplier = state[kStateMultiplier];
    const float frozen = state[kStateFrozen];
    const float flag = scaler.stale_flag != 0 ? global<float>(scaler.stale_flag) : 0;
    is_frozen = frozen != 0;
    if (!is_frozen && (scaler.stale || flag != 0)) multiplier = 0;
  }
  return float_of(broadcast(bits_of(multiplier)));
}

/// The one scale of a whole tensor, if it has one. All of a block's threads make each call
/// together. Start the loads of x first, to hide the wait for the state.
class TensorScale {
 public:
  FP8RT_DEVICE explicit TensorScale(const CastScaler& scaler) : scaler_(scaler) {
    if (is_fixed()) multiplier_ = stored_scale();
    if (records()) multiplier_ = delayed_multiplier(scaler, is_frozen_);
  }

  /// With what `delayed_multiplier` gave.
  FP8RT_DEVICE TensorScale(const CastScaler& scaler, float multiplier, bool is_frozen)
      : scaler_(scaler), multiplier_(multiplier), is_frozen_(is_frozen) {}

  /// Whether the scaler is dynamic, unseeded or stale.
  FP8RT_DEVICE bool needs_amax() const { return !is_fixed() && multiplier_ == 0; }

  /// Once, before `multiplier` or `scale`.
  FP8RT_DEVICE void settle(float amax) {
    if (is_fixed()) multiplier_ = 1 / (multiplier_ != 0 ? multiplier_ : scaler_.static_scale);
    if (needs_amax()) multiplier_ = multiplier_for(amax, scaler_.ceiling, scaler_.power_of_two);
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
