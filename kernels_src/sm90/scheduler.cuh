// The tile scheduler: which tiles a block computes, and which steps along K.
//
// A cluster's first tile is the one with its own index. It claims each later one from a counter, so
// clusters that start late, because another stream holds their SMs, leave their share to the rest.
// No result depends on which cluster computes it.
//
// A grouped matmul's tiles depend on offsets in memory. The warp that claims a tile finds out where
// it lies (groups.cuh) and tells the others, even for the first.
#pragma once

#include "sm90/groups.cuh"
#include "sm90/pipeline.cuh"

namespace fp8rt::sm90 {

/// A tile's first row and column.
struct Origin {
  int row;
  int col;
  // In a grouped kernel.
  int group = 0;
  int end_row = 0;            ///< Of the group.
  bool side_by_side = false;  ///< As `GroupRaster` explains.
};

FP8RT_DEVICE int lhs_end(const MatmulParams& params, Origin origin) {
  return kGrouped ? origin.end_row : params.lhs().rows;
}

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
struct DenseWorkTile {
  const MatmulParams& params;
  u32 index;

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
FP8RT_DEVICE DenseWorkTile first_tile(const MatmulParams& params) {
  return {params,
          params.split.quotient(kSplit ? blockIdx.x : blockIdx.x >> params.multicast_shift)};
}

/// Carries claimed tiles from one warp of a cluster to all that walk over them.
class TileQueue {
 public:
  /// For the entry that follows `count` others.
  FP8RT_DEVICE TileQueue(const MatmulParams& params, u32 count)
      : params_(params),
        entry_(params.layout.queue + count % kQueueLength * queue_entry_bytes(kGrouped)),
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

  // A grouped kernel's warps read an entry whenever they need it, and release it with the tile.

  /// In the cluster's first block.
  FP8RT_DEVICE void put(const GroupTile& tile) const {
    const int words[]{tile.group, tile.row, tile.col, tile.end_row, tile.first_step, tile.end_step};
    barrier_wait(empty(), parity_ ^ 1);
    if (lane() == 0) {
      *shared_at<GroupTile>(entry_ + kIndex) = tile;
      barrier_arrive(full());
    } else if (lane() < multicast_blocks(params_)) {
      const SharedAddress theirs = in_block(full(), lane());
      barrier_expect_in_cluster(theirs, sizeof tile);
#pragma unroll
      for (int i = 0; i < sizeof tile / 4; ++i)
        send_word(theirs + kIndex + 4 * i, words[i], theirs);
    }
    __syncwarp();
  }

  FP8RT_DEVICE bool wait_for_tile() const {
    barrier_wait(full(), parity_);
    return read(GroupTile::kGroup) != GroupTile::kNone;
  }

  FP8RT_DEVICE int read(GroupTile::Word word) const {
    return __shfl_sync(~0U, lane() == 0 ? load_int(full() + kIndex + 4 * word) : 0, 0);
  }

  FP8RT_DEVICE void release() const {
    if (lane() == 0) barrier_arrive_in_cluster(in_block(empty(), 0));
    __syncwarp();
  }

  /// In the cluster's first block, which must not end while another's release is on its way. It
  /// has waited for all but the latest of the `count` entries that held a tile.
  static FP8RT_DEVICE void drain(const MatmulParams& params, u32 count) {
    if (multicast_blocks(params) == 1) return;
#pragma unroll 1
    for (u32 index = count - min(count, kQueueLength - 1); index < count; ++index) {
      const TileQueue entry(params, index);
      barrier_wait(entry.empty(), entry.parity_);
    }
  }

 private:
  static constexpr u32 kIndex = 16;

  FP8RT_DEVICE SharedAddress full() const { return shared_base() + entry_; }
  FP8RT_DEVICE SharedAddress empty() const { return full() + 8; }

  const MatmulParams& params_;
  u32 entry_;
  u32 parity_;
};

/// It holds only its place in the queue.
struct GroupedWorkTile {
  const MatmulParams& params;
  u32 count;

  FP8RT_DEVICE Origin origin() const {
    const TileQueue entry(params, count);
    const ClusterCoordinates own = cluster_coordinates(params);
    const int row = entry.read(GroupTile::kRow);
    const int end_row = entry.read(GroupTile::kEndRow);
    const bool side_by_side = params.grouped.raster.pairs != 0 && end_row - row <= kRows;
    return {row + (side_by_side ? 0 : own.down) * kRows,
            entry.read(GroupTile::kCol) + (side_by_side ? own.down : own.across) * kCols,
            entry.read(GroupTile::kGroup), end_row, side_by_side};
  }

  FP8RT_DEVICE StepRange steps() const {
    const TileQueue entry(params, count);
    return {entry.read(GroupTile::kFirstStep), entry.read(GroupTile::kEndStep)};
  }
};

FP8RT_DEVICE bool claims_tiles(const MatmulParams& params) {
  return kGrouped || (!kSplit && params.claims_tiles != 0);
}

#ifdef FP8RT_GROUPED

using WorkTile = GroupedWorkTile;

/// Calls body(tile, count) for each of this block's tiles, of which there may be none.
template <class Body>
FP8RT_DEVICE void for_each_tile(const MatmulParams& params, bool claims, Body body) {
  const bool schedules = claims && cluster_rank() == 0;
  // Addresses, because NVRTC 13.0 never returns from this loop if its atomics take pointers.
  const Address claimed_tiles = params.counters;
  const Address finished_clusters = params.counters + 4;
  GroupScan scan(params);
  if (schedules) scan.prefetch_offsets();
  u32 index = blockIdx.x >> params.multicast_shift;
  u32 count = 0;
  for (;; ++count) {
    const TileQueue queue(params, count);
    if (schedules) queue.put(scan.find(__shfl_sync(~0U, index, 0)));
    if (!queue.wait_for_tile()) break;
    body(WorkTile{params, count}, count);
    if (schedules && lane() == 0) index = params.clusters + atomic_increment(claimed_tiles);
    queue.release();
  }
  if (!schedules) return;
  // The cluster that runs out last returns both counters to zero.
  const bool is_last = lane() == 0 && atomic_increment(finished_clusters) == params.clusters - 1;
  store_if<u32>(is_last, claimed_tiles, 0);
  store_if<u32>(is_last, finished_clusters, 0);
  TileQueue::drain(params, count);
}

#else

using WorkTile = DenseWorkTile;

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
  if (claims && claims_tiles(params) && cluster_rank() == 0) TileQueue::drain(params, count - 1);
}

#endif

}  // namespace fp8rt::sm90
