// How the blocks of one launch agree on a tensor's amax.
#pragma once

#include "common/grid_barrier.cuh"
#include "common/reduce.cuh"
#include "portable/patches.h"

#if __CUDA_ARCH__ >= 900
#include "sm90/cluster_max.cuh"
#endif

namespace fp8rt::portable {

/// Every thread makes each call, in this order.
///
/// In a grid, a tensor's blocks meet in `mailbox`, a float of global memory that is theirs until
/// they end. An output's scale is such a float, so the launch needs no scratch. One of them
/// `leads`.
class Meeting {
 public:
  FP8RT_DEVICE Meeting(Address mailbox, bool leads) : mailbox_(mailbox), leads_(leads) {}

  FP8RT_DEVICE bool is_open() const { return venue_ != Venue::none; }

  /// Comes before the block reads its part, which hides the time that this takes. A block that does
  /// not call it meets alone.
  FP8RT_DEVICE void open(Venue venue) {
    venue_ = venue;
    if (venue_ == Venue::grid) {
      if (leads_ && threadIdx.x == 0) global<float>(mailbox_) = 0;
      barrier_.arrive(/*publishes=*/leads_);
    }
#if __CUDA_ARCH__ >= 900
    if (venue_ == Venue::cluster) cluster().open();
#endif
  }

  /// The largest of all the threads' magnitudes.
  FP8RT_DEVICE float largest(float magnitude) {
    if (venue_ == Venue::grid) barrier_.wait();
    magnitude = block_max(magnitude);
#if __CUDA_ARCH__ >= 900
    if (venue_ == Venue::cluster) return cluster().of(magnitude);
#endif
    if (venue_ != Venue::grid) return magnitude;

    __shared__ float of_grid;
    if (threadIdx.x == 0) atomic_max(mailbox_, magnitude);
    barrier_.arrive(/*publishes=*/true);
    barrier_.wait();
    if (threadIdx.x == 0) of_grid = load_from_grid(mailbox_);
    sync_block();
    // The read has returned, so this round tells when the last block is done with the mailbox.
    barrier_.arrive(/*publishes=*/false);
    return of_grid;
  }

  /// True in one of the tensor's threads, which may then write to the mailbox.
  FP8RT_DEVICE bool close() const {
    if (leads_ && venue_ == Venue::grid) barrier_.wait();
    return leads_ && threadIdx.x == 0;
  }

 private:
#if __CUDA_ARCH__ >= 900
  static FP8RT_DEVICE sm90::ClusterMax& cluster() {
    __shared__ sm90::ClusterMax shared;
    return shared;
  }
#endif

  Address mailbox_;
  bool leads_;
  Venue venue_ = Venue::none;
  GridBarrier barrier_;
};

}  // namespace fp8rt::portable
