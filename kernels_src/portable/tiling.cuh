// Which part of a matrix a block takes, and where in it each thread's vectors lie.
#pragma once

#include "common/dependent_launch.cuh"
#include "portable/vectors.cuh"

namespace fp8rt::portable {

/// Comes before a kernel reads or writes global memory.
FP8RT_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  allow_next_kernel();
}

/// A part of the kernel's argument, which is then read where it is used and holds no registers
/// until then.
template <class T>
FP8RT_DEVICE const T& read_late(const T& part) {
  return (&part)[unhoisted_uniform(0)];
}

struct Tile {
  i64 down;
  i64 across;

  FP8RT_DEVICE bool is_first() const { return down == 0 && across == 0; }
  FP8RT_DEVICE Tile transposed() const { return {across, down}; }

  /// A reduction starts from the end, where its input was written last, and so leaves the start in
  /// the cache for the cast that follows.
  FP8RT_DEVICE Tile mirrored(const Tiling& tiles) const {
    return {tiles.down - 1 - down, tiles.across - 1 - across};
  }
};

/// Calls `work` for each of this block's tiles. The grid is no larger than the tiles are.
template <class Work>
FP8RT_DEVICE void for_each_tile(const Tiling& tiles, Work work) {
  Tile tile{blockIdx.y, blockIdx.x};
  do {
    FP8RT_INLINED work(tile);
    tile.across += gridDim.x;
    if (tile.across >= tiles.across) tile = {tile.down + gridDim.y, blockIdx.x};
  } while (tile.down < tiles.down);
}

FP8RT_DEVICE int team_lane(const Teams& teams) { return threadIdx.x & (teams.size() - 1); }

/// Each `group` of a team's threads holds one stretch of the segment. Its threads take consecutive
/// vectors, so that their accesses coalesce.
template <class R>
FP8RT_DEVICE Place place_in_team(const Teams& teams, const Tile& tile, int group) {
  const i64 row = tile.down * (blockDim.x >> teams.log2_size) + (threadIdx.x >> teams.log2_size);
  const int vector = (team_lane(teams) & -group) * kVectorsPerThread + (threadIdx.x & (group - 1));
  const i64 first_vector = tile.across * kVectorsPerThread << teams.log2_size;
  return {row, (first_vector + vector) * R::kLength, 0, group * R::kLength};
}

template <class R>
FP8RT_DEVICE Place place_in_team(const Teams& teams, const Tile& tile) {
  return place_in_team<R>(teams, tile, teams.size());
}

/// Moves the vectors back until they are aligned in `view`. A load can be misaligned at little cost
/// and a store cannot, so kernels align to their output.
template <class R>
FP8RT_DEVICE Place aligned_to(const View& view, Place place) {
  if (view.col_stride == 1) place.col -= view.at<R::kSize>(place.row, 0) % alignof(R) / R::kSize;
  return place;
}

}  // namespace fp8rt::portable
