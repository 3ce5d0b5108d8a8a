// Reductions and broadcasts. Every thread of a block calls these, and gets the result.
#pragma once

#include "common/intrinsics.cuh"

namespace fp8rt {

/// The first thread's value.
FP8RT_DEVICE u32 broadcast(u32 value) {
  __shared__ u32 shared;
  sync_block();  // An earlier call may still be reading.
  if (threadIdx.x == 0) shared = value;
  sync_block();
  return shared;
}

/// `warps` consecutive warps, a power of two, share a result.
FP8RT_DEVICE float max_over_warps(float magnitude, u32 warps) {
  __shared__ float of_warp[1024 / kWarpSize];
  const u32 warp = threadIdx.x / kWarpSize;
  magnitude = warp_max(magnitude);
  sync_block();  // An earlier call may still be reading.
  if (threadIdx.x % kWarpSize == 0) of_warp[warp] = magnitude;
  sync_block();
  return warp_max(of_warp[(warp & -warps) | (threadIdx.x & (warps - 1))]);
}

FP8RT_DEVICE float block_max(float magnitude) {
  return max_over_warps(magnitude, blockDim.x / kWarpSize);
}

/// A step of a reduce-scatter between the two lanes that differ in that bit. The lower gets the
/// larger `first` of the two, and the upper the larger `second`.
FP8RT_DEVICE float scatter_max(float first, float second, int lane_bit) {
  const bool is_upper = (threadIdx.x & lane_bit) != 0;
  return fmaxf(is_upper ? second : first, shuffle_xor(is_upper ? first : second, lane_bit));
}

/// A team is `size` consecutive threads, a power of two that is the same throughout the block.
FP8RT_DEVICE float team_max(float magnitude, int size) {
  if (size > kWarpSize) return max_over_warps(magnitude, size / kWarpSize);
  if (size == kWarpSize) return warp_max(magnitude);
  for (int mask = size / 2; mask > 0; mask /= 2) {
    magnitude = fmaxf(magnitude, shuffle_xor(magnitude, mask));
  }
  return magnitude;
}

}  // namespace fp8rt
