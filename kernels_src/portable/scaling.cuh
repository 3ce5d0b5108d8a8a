// How a cast gets its multipliers, writes its scales and records its amax.
#pragma once

#include "common/convert.cuh"
#include "common/reduce.cuh"
#include "common/scaler_state.h"
#include "portable/cast.h"

namespace fp8rt::portable {

/// The one scale of a whole tensor, if it has one. All of a block's threads make each call
/// together.
class TensorScale {
 public:
  /// It does not wait for the state, so that loads of x can follow at once.
  FP8RT_DEVICE explicit TensorScale(const CastScaler& scaler) : scaler_(scaler) {
    if (is_fixed() || records()) multiplier_ = state(is_fixed() ? kStateScale : kStateMultiplier);
  }

  /// Whether the scaler is dynamic or unseeded.
  FP8RT_DEVICE bool needs_amax() const { return multiplier_ == 0; }

  /// Once, before `multiplier` or `scale`.
  FP8RT_DEVICE void settle(float amax) {
    if (is_fixed()) {
      multiplier_ = 1 / multiplier_;
    } else if (needs_amax()) {
      multiplier_ = multiplier_for(amax, scaler_.ceiling, scaler_.power_of_two);
    }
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

  FP8RT_DEVICE float scale() const { return is_fixed() ? state(kStateScale) : 1 / multiplier_; }

  /// For one thread of the grid.
  FP8RT_DEVICE void write(const View& scales) const {
    if (scales.rows != 0) global<float>(scales.address) = scale();
  }

  FP8RT_DEVICE bool records() const { return scaler_.source == ScaleSource::delayed; }

  /// Takes the amax of what this thread has read.
  FP8RT_DEVICE void record(float amax) const {
    amax = block_max(scaler_.amax_is_supplied ? given_amax() : amax);
    if (threadIdx.x == 0 && state(kStateFrozen) == 0) {
      atomic_max(scaler_.state + kStatePending * sizeof(float), amax);
    }
  }

 private:
  FP8RT_DEVICE bool is_fixed() const { return scaler_.source == ScaleSource::fixed; }
  FP8RT_DEVICE float state(int index) const { return (&global<float>(scaler_.state))[index]; }

  const CastScaler& scaler_;
  float multiplier_ = 0;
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
  if (is_first) global<float>(out.scales.at<sizeof(float)>(down, across)) = 1 / multiplier;
  return multiplier;
}

}  // namespace fp8rt::portable
