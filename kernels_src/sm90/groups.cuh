// Finds a grouped matmul's tiles from its offsets, and clears the outputs that no tile covers.
// A warp scans 32 groups at a time, so there is no table to build and no limit on their number.
#pragma once

#include "sm90/options.cuh"

namespace fp8rt::sm90 {

/// The rows from `start` + `size` up to `end` are unused.
struct Group {
  int start;
  int size;
  int end;
};

/// Lane i gets group `first` + i, or an empty one past the last. The first starts at `start`.
FP8RT_DEVICE Group read_groups(const MatmulGroups& groups, int first, int start) {
  const int offset = 4 * min(first + lane(), groups.count - 1);
  const int count = groups.counts != 0 ? global<i32>(groups.counts + offset) : groups.rows;
  int end = min(max(global<i32>(groups.ends + offset), start), groups.rows);
  int before = __shfl_up_sync(~0U, end, 1);
  if (__any_sync(~0U, end < before)) {
#pragma unroll 1
    for (int apart = 1; apart < kWarpSize; apart *= 2)
      end = max(end, __shfl_up_sync(~0U, end, apart));
    before = __shfl_up_sync(~0U, end, 1);
  }
  if (lane() == 0) before = start;
  return {before, max(0, min(count, end - before)), end};
}

FP8RT_DEVICE int last_end(Group own) { return __shfl_sync(~0U, own.end, kWarpSize - 1); }

/// A cluster's tile.
struct GroupTile {
  enum Word { kGroup, kRow, kCol, kEndRow, kFirstStep, kEndStep };
  static constexpr int kNone = -1;

  int group;  ///< Or kNone, after the last tile.
  int row;
  int col;
  int end_row;
  int first_step;
  int end_step;
};
static_assert(sizeof(GroupTile) == kGroupTileBytes);

/// Tiles are numbered group by group. A group with no rows has none, so its weight is never read.
class GroupScan {
 public:
  FP8RT_DEVICE explicit GroupScan(const MatmulParams& params)
      : params_(params), groups_(params.grouped.groups), raster_(params.grouped.raster) {}

  /// One run's offsets would otherwise have to arrive before the next one's were asked for.
  FP8RT_DEVICE void prefetch_offsets() const {
    const int group = lane() * kWarpSize;
    if (groups_.ragged == Ragged::none || group >= groups_.count) return;
    prefetch_line_to_l1(groups_.ends + 4 * group);
    if (groups_.counts != 0) prefetch_line_to_l1(groups_.counts + 4 * group);
  }

  /// The index never falls from one call to the next.
  FP8RT_DEVICE GroupTile find(u32 index) {
    return tile_at(groups_.ragged == Ragged::none ? place_in_batch(index) : scan_to(index));
  }

 private:
  /// A tile's group, and its index there.
  struct Place {
    int group;
    int start;
    int size;
    u32 index;
  };

  FP8RT_DEVICE Place place_in_batch(u32 index) const {
    const u32 tiles = tiles_for(out_rows());
    return {static_cast<int>(index / tiles), 0, 0, index % tiles};
  }

  FP8RT_DEVICE Place scan_to(u32 index) {
    Group own;
    u32 tiles;
#pragma unroll 1
    while (true) {
      own = read_groups(groups_, first_, start_);
      const int rows = groups_.ragged == Ragged::k && own.size > 0 ? out_rows() : own.size;
      tiles = tiles_for(rows);
      const u32 next = tiles_before_ + __reduce_add_sync(~0U, tiles);
      if (index < next || first_ + kWarpSize >= groups_.count) break;
      first_ += kWarpSize;
      start_ = last_end(own);
      tiles_before_ = next;
    }
    const u32 through = tiles_before_ + running_sum(tiles);
    // Past the last tile, this is a group that does not exist.
    const int owner = __popc(__ballot_sync(~0U, through <= index));
    return {first_ + owner, __shfl_sync(~0U, own.start, owner), __shfl_sync(~0U, own.size, owner),
            index - __shfl_sync(~0U, through - tiles, owner)};
  }

  static FP8RT_DEVICE u32 running_sum(u32 value) {
#pragma unroll
    for (int apart = 1; apart < kWarpSize; apart *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, value, apart);
      if (lane() >= apart) value += earlier;
    }
    return value;
  }

  FP8RT_DEVICE int out_rows() const { return params_.lhs().rows; }

  FP8RT_DEVICE u32 tiles_down(int rows) const {
    return raster_.height.quotient(rows + raster_.height.value - 1);
  }

  FP8RT_DEVICE u32 tiles_for(int rows) const {
    const u32 down = tiles_down(rows);
    const u32 across = raster_.tiles_across;
    return (down >> raster_.pairs) * across + (down & raster_.pairs) * ceil_div(across, 2);
  }

  /// Within a group the order is a dense matmul's, in bands of nearly equal height. A tile for
  /// blocks side by side goes with the last band's two columns that use the same weights.
  FP8RT_DEVICE GroupTile tile_at(Place place) const {
    const auto [group, start, size, index] = place;
    if (group >= groups_.count) return {GroupTile::kNone};
    const bool by_rows = groups_.ragged == Ragged::rows;
    const int first_row = by_rows ? start : 0;
    const int rows = by_rows ? size : out_rows();
    const u32 down = tiles_down(rows) >> raster_.pairs;
    const u32 bands = max(raster_.band.quotient(down + raster_.band.value - 1), 1);
    const u32 full_height = ceil_div(down, bands);
    const u32 band = min(index / max(full_height * raster_.tiles_across, 1), bands - 1);
    const u32 height = min(full_height, down - band * full_height);
    const u32 left_over = band == bands - 1 ? tiles_down(rows) & raster_.pairs : 0;

    const u32 in_band = index - band * full_height * raster_.tiles_across;
    const u32 in_columns = in_band % (2 * height + left_over);
    const u32 second = in_columns >= height + left_over ? 1 : 0;
    const u32 across = in_band / (2 * height + left_over) * 2 + second;
    const u32 lower = in_columns < left_over ? height : in_columns - left_over - second * height;
    const u32 row = ((band * full_height + lower) << raster_.pairs) * raster_.height.value;
    const bool forwards = (bands - band) % 2 == 1;
    const u32 col =
        (forwards ? across : raster_.tiles_across - 1 - across) * params_.lhs().multicast * kCols;

    const bool by_k = groups_.ragged == Ragged::k;
    const int first_step = by_k ? start / kScaleBlock + group : 0;
    return {.group = group,
            .row = first_row + static_cast<int>(row),
            .col = static_cast<int>(col),
            .end_row = first_row + rows,
            .first_step = first_step,
            .end_step = first_step + (by_k ? ceil_div(size, kScaleBlock) : params_.steps)};
  }

  const MatmulParams& params_;
  const MatmulGroups& groups_;
  const GroupRaster& raster_;
  // Of the run of groups that the last tile lay in.
  int first_ = 0;
  int start_ = 0;
  u32 tiles_before_ = 0;
};

/// Writes zeros to `rows` rows of the output. The grid's consumer warps take the rows in turn, from
/// one that `salt` picks.
template <int ElementBytes>
FP8RT_DEVICE void clear_rows(const MatmulParams& params, Consumer consumer, Address first, int rows,
                             u32 salt) {
  const u32 warps = gridDim.x * kConsumerWarps;
  const i64 bytes = params.rhs().rows * i64{ElementBytes};
  const i64 in_vectors = params.out.aligned ? bytes - bytes % sizeof(uint4) : 0;
#pragma unroll 1
  for (u32 row = (consumer.warp * gridDim.x + blockIdx.x + salt) % warps; row < rows;
       row += warps) {
    const Address start = first + row * params.out.row_bytes;
#pragma unroll 1
    for (i64 byte = lane() * sizeof(uint4); byte < in_vectors; byte += kWarpSize * sizeof(uint4))
      global<uint4>(start + byte) = {};
#pragma unroll 1
    for (i64 byte = in_vectors + lane() * sizeof(u16); byte < bytes;
         byte += kWarpSize * sizeof(u16))
      global<u16>(start + byte) = 0;
  }
  __syncwarp();
}

/// Consumers do it while their first stage is on its way.
template <int ElementBytes>
FP8RT_DEVICE void clear_unused(const MatmulParams& params, Consumer consumer) {
  const MatmulGroups& groups = params.grouped.groups;
  const Output& out = params.out;
  if (!groups.clears) return;
  const bool by_k = groups.ragged == Ragged::k;
  int start = 0;
#pragma unroll 1
  for (int first = 0; first < groups.count; first += kWarpSize) {
    const Group own = read_groups(groups, first, start);
    start = last_end(own);
    const int group = first + lane();
    const int used_end = own.start + own.size;
    const int of_matrix = own.size == 0 ? params.lhs().rows : 0;
    const int of_gap = (group == groups.count - 1 ? groups.rows : own.end) - used_end;
    const int rows = group >= groups.count ? 0 : by_k ? of_matrix : of_gap;
#pragma unroll 1
    for (u32 left = __ballot_sync(~0U, rows > 0); left != 0; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const int row = by_k ? 0 : __shfl_sync(~0U, used_end, owner);
      const Address matrix = out.address + (first + owner) * params.grouped.out_bytes;
      clear_rows<ElementBytes>(params, consumer, matrix + row * out.row_bytes,
                               __shfl_sync(~0U, rows, owner), row + (first + owner) * kWarpSize);
    }
  }
}

}  // namespace fp8rt::sm90
