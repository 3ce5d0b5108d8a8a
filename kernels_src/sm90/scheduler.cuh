// The tile scheduler: which tiles a block computes, and which steps along K.
//
// A cluster's first tile is the one with its own index. It claims each later one from a counter, so
// clusters that start late, because another stream holds their SMs, leave their share to the rest.
// No result depends on which cluster computes it.
#pragma once

#include "sm90/pipeline.cuh"

namespace fp8rt::sm90 {

/// A tile's first row and column.
struct Origin {
  int row;
  int col;
};

/// In a cluster's tile, blocks one above the other share the rhs, and blocks side by side the lhs.
struct ClusterCoordinates {
  int down;
  int across;
};

FP8RT_DEVICE ClusterCoordinates cluster_coordinates(const MatmulParams& params) {
  const int rank = multicast_rank(params);
  return {rank & (params.rhs().multicast - 1), rank >> (params.rhs().multicast - 1)};
}

/// A block's part of a cluster's tile. It holds only the index, to spare registers while summing.
struct WorkTile {
  const MatmulParams& params;
  u32 index;

  /// Which product of a batch it belongs to. A dense matmul has one.
  static FP8RT_DEVICE int group() { return 0; }

  FP8RT_DEVICE Origin origin() const {
    const Raster& raster = params.raster;
    const u32 band = raster.band_tiles.quotient(index);
    const u32 within = index - band * raster.band_tiles.value;
    const Divisor height = band < raster.full_bands ? raster.band_height : raster.last_band_height;
    u32 across = height.quotient(within);
    const u32 down = band * raster.band_height.value + within - across * height.value;
    // Every other band runs backwards, and so starts on the rhs that the last one left in L2.
    if (band % 2 == 1) across = raster.tiles_across - 1 - across;
    const ClusterCoordinates own = cluster_coordinates(params);
    return {static_cast<int>(down * params.rhs().multicast + own.down) * kRows,
            static_cast<int>(across * params.lhs().multicast + own.across) * kCols};
  }

  FP8RT_DEVICE StepRange steps() const {
    if constexpr (kTeams > 1) return {0, params.steps};
    const u32 part = part_of_k(params);
    const u32 all = params.steps;
    return {static_cast<int>(params.split.quotient(part * all)),
            static_cast<int>(params.split.quotient((part + 1) * all))};
  }
};

/// Reading %clusterid would take a division.
FP8RT_DEVICE WorkTile first_tile(const MatmulParams& params) {
  return {params,
          params.split.quotient(kSplit ? blockIdx.x : blockIdx.x >> params.multicast_shift)};
}

/// Carries claimed tiles from one warp of a cluster to all that walk over them.
class TileQueue {
 public:
  /// For the tile that follows `count` + 1 others.
  FP8RT_DEVICE TileQueue(const MatmulParams& params, u32 count)
      : params_(params),
        entry_(params.layout.queue + count % kQueueLength * kQueueEntryBytes),
        parity_(count / kQueueLength % 2) {}

  FP8RT_DEVICE void init() const {
    constexpr int kProducerWarps = kScalesAlongK ? 4 : kHasScaleBias ? 3 : 2;
    barrier_init(full(), 1);
    barrier_init(empty(), (kConsumerWarps + kProducerWarps) * multicast_blocks(params_));
  }

  /// In the cluster's first block.
  FP8RT_DEVICE void claim() const {
    u32 index = 0;
    if (lane() == 0) {
      // Each cluster makes one claim in vain, so the last of all returns the counter to zero.
      u32& claimed = global<Counters>(params_.counters).claimed_tiles;
      index = params_.clusters + atomicInc(&claimed, params_.raster.tiles - 1);
    }
    barrier_wait(empty(), parity_ ^ 1);
    index = __shfl_sync(~0U, index, 0);
    if (lane() == 0) {
      *shared_at<u32>(entry_ + kIndex) = index;
      barrier_arrive(full());
    } else if (lane() < multicast_blocks(params_)) {
      barrier_expect_in_cluster(in_block(full(), lane()), sizeof index);
      send_word(in_block(full() + kIndex, lane()), index, in_block(full(), lane()));
    }
    __syncwarp();
  }

  FP8RT_DEVICE u32 take() const {
    barrier_wait(full(), parity_);
    const u32 index = __shfl_sync(~0U, lane() == 0 ? *shared_at<u32>(entry_ + kIndex) : 0, 0);
    // Nothing waits for the last entry, so the first block could end before an arrival reached it.
    if (lane() == 0 && index < params_.raster.tiles)
      barrier_arrive_in_cluster(in_block(empty(), 0));
    return index;
  }

 private:
  static constexpr u32 kIndex = 16;

  FP8RT_DEVICE SharedAddress full() const { return shared_base() + entry_; }
  FP8RT_DEVICE SharedAddress empty() const { return full() + 8; }

  const MatmulParams& params_;
  u32 entry_;
  u32 parity_;
};

FP8RT_DEVICE bool claims_tiles(const MatmulParams& params) {
  return !kSplit && params.claims_tiles != 0;
}

/// Calls body(tile, count) for each of this block's tiles. `count` is how many came before. Every
/// warp that has work calls it, and the one that is furthest ahead `claims`.
template <class Body>
FP8RT_DEVICE void for_each_tile(const MatmulParams& params, bool claims, Body body) {
  u32 index = first_tile(params).index;
  u32 count = 0;
  do {
    body(WorkTile{params, index}, count);
    if (claims_tiles(params)) {
      const TileQueue queue(params, count);
      if (claims && cluster_rank() == 0) queue.claim();
      index = queue.take();
    } else {
      index += params.clusters;
    }
    ++count;
  } while (!kSplit && index < params.raster.tiles);
}

}  // namespace fp8rt::sm90
