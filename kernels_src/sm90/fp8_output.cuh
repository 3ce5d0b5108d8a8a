// The scaling of an FP8 output.
//
// Under a delayed scaler, a launch encodes with the state's multiplier and finds the amax. Its last
// warp to finish records that. If the scale proves to be unseeded or stale, that warp leaves the
// right multiplier for a second launch, which otherwise ends at once. So no block waits for another
// or branches on the state, which another stream may be changing.
#pragma once

#include "common/convert.cuh"
#include "common/replay_counter.h"
#include "common/scaler_state.h"
#include "sm90/scheduler.cuh"

namespace fp8rt::sm90 {

FP8RT_DEVICE float& state_of(const Fp8Output& out, int index) {
  return (&global<float>(out.state))[index];
}

/// Every thread of the grid gets the same answer.
FP8RT_DEVICE bool is_needless_retry(const Fp8Output& out) {
  if (out.scaling != OutScaling::retry) return false;
  allow_next_kernel();
  wait_for_previous_kernel();
  return global<float>(out.retry_multiplier) == 0;
}

/// The multiplier of a whole output. The grid's first thread stores a static scale.
FP8RT_DEVICE float choose_tensor_multiplier(const Fp8Output& out) {
  if (out.scaling == OutScaling::none || out.scaling == OutScaling::blocks) return 1;
  const float stored = global<float>(out.tensor_factor);
  if (out.scaling != OutScaling::fixed) return stored;
  const float scale = stored != 0 ? stored : out.described_scale;
  if (blockIdx.x == 0 && threadIdx.x == 0) global<float>(out.scales) = scale;
  return 1 / scale;
}

/// The multiplier for a 1x128 block. With `writes`, its scale is stored.
FP8RT_DEVICE float choose_block_multiplier(const Fp8Output& out, float amax, int row, int col,
                                           bool writes) {
  const float multiplier = multiplier_for(amax, out.ceiling, out.power_of_two != 0);
  if (writes) {
    global<float>(out.scales + row * out.scale_row_bytes +
                  col / kScaleBlock * out.scale_col_bytes) = 1 / multiplier;
  }
  return multiplier;
}

/// Multiplies a result, and makes it NaN wherever its code must be.
FP8RT_DEVICE float scaled_for_fp8(const Fp8Output& out, float value, float multiplier) {
  const float scaled = nan_if_infinite(value) * multiplier;
  return fabsf(scaled) > out.nan_above ? float_of(kNanBits) : scaled;
}

/// For one thread, once the whole output's amax is known.
FP8RT_DEVICE void settle_delayed_scale(const Fp8Output& out, float amax) {
  const float seeded = state_of(out, kStateMultiplier);
  const float frozen = state_of(out, kStateFrozen);
  bool is_stale = out.stale != 0;
  if (out.replay_counter != 0) {
    const float newest = state_of(out, kStateHistory);
    ReplayCounter& counter = global<ReplayCounter>(out.replay_counter);
    const Replay replay(counter, fingerprint_of(bits_of(seeded), bits_of(frozen), bits_of(newest)),
                        is_stale);
    is_stale = replay.is_stale();
    counter.mark = replay.mark((is_stale && amax == newest) || state_of(out, kStatePending) == 0);
    counter.progress += ReplayCounter::kOneReplay;
  }
  const bool retries = seeded == 0 || (is_stale && frozen == 0);
  const float multiplier =
      retries ? multiplier_for(amax, out.ceiling, out.power_of_two != 0) : seeded;
  global<float>(out.scales) = 1 / multiplier;
  global<float>(out.retry_multiplier) = retries ? multiplier : 0;
  if (frozen == 0) atomic_max(out.state + kStatePending * sizeof(float), amax);
}

/// The last thing that each consumer warp does, with the amax of each thread's results.
FP8RT_DEVICE void record_amax(const MatmulParams& params, float amax) {
  if (params.fp8.scaling != OutScaling::delayed) return;
  amax = warp_max(amax);
  if (lane() != 0) return;
  Counters& counters = global<Counters>(params.counters);
  atomicMax(&counters.amax, bits_of(amax));
  fence_device();
  const u32 last = gridDim.x * kConsumerWarps - 1;
  if (atomicInc(&counters.finished_warps, last) != last) return;
  fence_device();
  settle_delayed_scale(params.fp8, float_of(atomicExch(&counters.amax, 0)));
}

}  // namespace fp8rt::sm90
