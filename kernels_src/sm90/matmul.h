// The run-time arguments of Hopper's matmul.
#pragma once

#include "common/epilogue.h"
#include "common/matmul_groups.h"
#include "common/tensor_map.h"
#include "sm90/tile.h"

namespace fp8rt::sm90 {

/// Divides numbers under 2^31 with one multiplication.
struct Divisor {
  u32 value;
  u32 multiplier;
  u32 shift;

  static constexpr Divisor of(u32 value) {
    u32 shift = 31;
    while ((u64{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<u32>(ceil_div(u64{1} << shift, value)), shift};
  }
  constexpr u32 quotient(u32 number) const {
    return static_cast<u32>(u64{number} * multiplier >> shift);
  }
  constexpr u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

/// The rasterization of cluster tiles. Clusters go down a band of them before they move across, so
/// that those running together share their operands in L2.
struct Raster {
  u32 tiles;
  u32 tiles_across;
  u32 full_bands;
  Divisor band_tiles;
  Divisor band_height;
  Divisor last_band_height;

  static constexpr Raster of(u32 down, u32 across, u32 band) {
    const u32 height = band < down ? band : down;
    return {.tiles = down * across,
            .tiles_across = across,
            .full_bands = down / height,
            .band_tiles = Divisor::of(height * across),
            .band_height = Divisor::of(height),
            .last_band_height = Divisor::of(down % height != 0 ? down % height : 1)};
  }
};

/// The same for each group, whose height only the device knows.
struct GroupRaster {
  /// 1 in a cluster of two blocks, one above the other. Where a group has rows left for only one,
  /// they stand side by side instead, and share nothing.
  u32 pairs;
  Divisor height;  ///< Of a cluster's tile, or with `pairs` of a block's.
  u32 tiles_across;
  Divisor band;
};

/// TMA is slow to fill the rows of a box that lie past the edge. So the last box is cut short, and
/// the rest of its tile holds stale bytes, which reach only results past the edge. Ragged rows have
/// an edge after each group, and there the short box serves any that it covers.
struct OperandMaps {
  TensorMap whole_boxes;
  TensorMap last_box;
  TensorMap scales;
};

struct Operand {
  Address codes;
  i64 row_bytes;
  Address scales;
  i64 scale_row_bytes;  ///< 0 where all rows share a scale.
  i64 scale_k_bytes;    ///< 0 where the scale is constant along K.
  i32 scale_row_shift;  ///< 7 where 128 rows share a scale.
  i32 rows;
  i32 multicast;  ///< Blocks of the cluster that read the same tile, 1 or 2. Each loads a part.
  Divisor prefetchers;  ///< Clusters that start on the same tile.
  bool read_once;       ///< L2 should drop it first.
  bool has_whole_boxes;
  bool has_last_box;
  bool scales_by_tma;  ///< Those along K; a warp copies them otherwise.
};

/// In a kernel with FP8RT_TRANSPOSED, the output's rows are the kernel's columns.
struct Output {
  Address address;
  i64 row_bytes;
  i64 col_bytes;
  i32 aligned;  ///< Rows are contiguous and start at multiples of 16 bytes.
  DType dtype;

  i32 bias_by_row;  ///< Of the tile. For the split schedule; the others know it.
  DType bias_dtype;
  Address bias_address;  ///< 0 for none.
  i64 bias_bytes;
};

/// `retry` is the launch that follows `delayed`, as fp8_output.cuh explains.
enum class OutScaling : i32 { none, fixed, blocks, delayed, retry };

struct Fp8Output {
  OutScaling scaling;
  float nan_above;  ///< The largest value where an overflow gives NaN, else infinity.
  i32 power_of_two;
  float ceiling;
  Address tensor_factor;  ///< The scale if it is fixed, and else the multiplier.
  float described_scale;  ///< Stands in for a fixed scale of 0.
  i32 stale;              ///< As in ScalerView, like the next two.
  Address state;
  Address replay_counter;
  Address retry_multiplier;  ///< A float of scratch.
  Address scales;
  i64 scale_row_bytes;
  i64 scale_col_bytes;
};

/// Offsets into shared memory, which starts with the stages.
struct Layout {
  u32 stages;
  u32 slots_per_warp;
  u32 slots;                 ///< Or the partials of the split schedule.
  u32 slots_overlap_stages;  ///< So no warp may store before all have multiplied.
  u32 stage_scales;
  u32 tile_scales;
  u32 tile_bias;
  u32 round_flags;
  u32 barriers;
  u32 queue;
};

/// Tiles that a cluster may have claimed before all its warps have heard of the first.
constexpr int kQueueLength = 4;

constexpr int kGroupTileBytes = 24;

/// For each place in the queue, a pair of barriers, and the tile's index or its `GroupTile`.
constexpr int queue_entry_bytes(bool grouped) { return 16 + (grouped ? kGroupTileBytes : 8); }

/// How the kernel uses those of common/counters.h.
struct Counters {
  u32 claimed_tiles;
  u32 finished_warps;
  u32 amax;
};

/// Bytes lead from one group's matrix to the next, and are 0 where all groups share one.
struct GroupedOperand {
  i64 code_bytes;
  i64 scale_bytes;
  i32 last_box_rows;
};

struct GroupedParams {
  MatmulGroups groups;
  GroupRaster raster;
  GroupedOperand operands[2];
  i64 out_bytes;
  i64 bias_bytes;
};

struct MatmulParams {
  Operand operands[2];  ///< The lhs, then the rhs.
  Output out;
  Raster raster;
  Layout layout;
  i32 k;
  i32 steps;            ///< Of the tile's depth, to cover K.
  Divisor split;        ///< Parts of K.
  u32 multicast_shift;  ///< 1 << this many blocks work on each part.
  i32 partials_per_block;
  i32 fillers;         ///< Threads that arrive on a stage as they fill it.
  i32 prefetch_steps;  ///< Fetched into L2 while the previous kernel ends.
  Address counters;
  u32 clusters;
  i32 claims_tiles;  ///< Otherwise each cluster takes a fixed share.
  EpilogueParams epilogue;
  Fp8Output fp8;
  OperandMaps maps[2];
  TensorMap out_map;
  GroupedParams grouped;

  constexpr const Operand& lhs() const { return operands[0]; }
  constexpr const Operand& rhs() const { return operands[1]; }
};

}  // namespace fp8rt::sm90
