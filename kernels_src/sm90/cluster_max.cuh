// The largest of one magnitude from each block, in a grid that is a single cluster.
#pragma once

#include "sm90/ptx.cuh"

namespace fp8rt::sm90 {

/// Lives in shared memory, and serves once. Every thread makes both calls.
class ClusterMax {
 public:
  /// Call it early: the other blocks wait for it before they send.
  FP8RT_DEVICE void open() {
    if (threadIdx.x == 0) {
      barrier_init(shared_address(&arrivals_), 1);
      publish_barriers();
    }
    cluster_arrive_relaxed();
  }

  FP8RT_DEVICE float of(float block_magnitude) {
    cluster_wait();
    // Bytes that arrive before this are counted too, and cannot end the phase without it.
    if (threadIdx.x == 0) barrier_expect(shared_address(&arrivals_), gridDim.x * sizeof(float4));
    if (const u32 peer = threadIdx.x; peer < gridDim.x) {
      send_four(in_block(shared_address(&partials_[blockIdx.x]), peer), float4{block_magnitude},
                in_block(shared_address(&arrivals_), peer));
    }
    barrier_wait(shared_address(&arrivals_), 0);
    return warp_max(partials_[min(threadIdx.x % kWarpSize, gridDim.x - 1)].x);
  }

 private:
  static constexpr int kLargestCluster = 8;

  float4 partials_[kLargestCluster];
  u64 arrivals_;
};

}  // namespace fp8rt::sm90
