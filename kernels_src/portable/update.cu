// Ends a step for a group of scalers, with a block for each.
#include "common/convert.cuh"
#include "common/reduce.cuh"
#include "portable/group.cuh"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

/// Moves the history back by one, puts `newest` in front, and gives this thread's share of the
/// maximum. It works from the oldest entries on, so that each is read before it is overwritten.
FP8RT_DEVICE float push(float* history, int length, float newest) {
  constexpr int kPerThread = 4;
  float largest = 0;
  for (int end = length; end > 0; end -= kPerThread * kThreads) {
    const int last = end - 1 - static_cast<int>(threadIdx.x);
    float moved[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int to = last - i * kThreads;
      moved[i] = to > 0 ? history[to - 1] : newest;
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (const int to = last - i * kThreads; to >= 0) history[to] = moved[i];
      largest = fmaxf(largest, moved[i]);
    }
  }
  return largest;
}

FP8RT_DEVICE void update(const GroupParams& params, i64 index) {
  const ScalerEntry scaler = entry_of(params, index);
  if (scaler.history == 0) return;
  float* state = &global<float>(scaler.state);
  const bool is_supplied = params.amaxes.rows != 0;
  const float own =
      supplied_amax(is_supplied ? global<float>(params.amaxes.at<sizeof(float)>(0, index))
                                : state[kStatePending]);
  // Another stream may be changing the state, and all threads must pass the same barriers.
  const float seen = float_of(broadcast(bits_of(state[kStateFrozen] != 0 ? -1 : own)));
  if (seen < 0) return;
  if (seen == 0) {
    if (is_supplied && threadIdx.x == 0) state[kStatePending] = 0;
    return;
  }

  const float largest = block_max(push(state + kStateHistory, scaler.history, seen));
  if (threadIdx.x != 0) return;
  const float multiplier =
      multiplier_for(scaler.most_recent ? seen : largest, scaler.ceiling, scaler.power_of_two);
  state[kStateScale] = 1 / multiplier;
  state[kStateMultiplier] = multiplier;
  state[kStatePending] = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_update(const GroupParams params) {
  follow_previous_kernel();
  for (i64 index = blockIdx.x; index < params.count; index += gridDim.x) update(params, index);
}

}  // namespace fp8rt::portable
