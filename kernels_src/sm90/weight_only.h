// The shape and the arguments of Hopper's weight-only matmul, for the host and the kernel.
#pragma once

#include "mma/groups.h"
#include "sm90/matmul.h"

namespace fp8rt::sm90::weight_only {

/// Of the output, for each consumer warpgroup. They are the weight's rows, and so wgmma's M.
constexpr int kWarpgroupCols = 64;
constexpr int kWarpCols = 16;
constexpr int kMostCols = 256;
/// A stage is released only once the next has arrived.
constexpr int kFewestStages = 2;
constexpr int kMostStages = 16;
/// A box of activations is as wide as the swizzle.
constexpr int kBoxBytes = 128;
/// Sums leave in vectors of this many. One more pads each row of them, for the banks' sake.
constexpr int kVectorSums = 4;
/// The barriers, and a scale and a bias for each column.
constexpr int kHeaderBytes = 3072;

struct Tile {
  int rows;  ///< Of the activations: wgmma's N. Only this and `promotes` choose the kernel.
  int cols;
  bool promotes;  ///< Each step's sums are scaled, and added to float32 totals.

  constexpr int k() const { return rows > 128 ? 64 : 128; }
  /// Higher tiles need the registers of a block with fewer threads.
  constexpr int most_cols() const { return rows > 64 ? kMostCols / 2 : kMostCols; }
  constexpr int consumer_warps() const { return round_up(cols, kWarpgroupCols) / kWarpCols; }
  constexpr int threads() const { return (consumer_warps() + 1) * 32; }

  // A stage has activations, then codes, then scales.
  constexpr int codes_offset() const { return rows * k() * 2; }
  constexpr int scales_offset() const { return codes_offset() + cols * k(); }
  constexpr int stage_bytes() const { return scales_offset() + (promotes ? kMostCols * 4 : 0); }

  // The finished sums take the place of the stages, followed by other blocks' split-K partials.
  constexpr int row_vectors() const { return cols / kVectorSums + 1; }
  constexpr int sums_bytes() const { return rows * row_vectors() * kVectorSums * 4; }
  constexpr int shared_bytes(int stages, int split) const {
    const int summing = stages * stage_bytes();
    const int storing = split == 1 ? sums_bytes() : 2 * sums_bytes() + split * kVectorSums * 4;
    return kHeaderBytes + (summing > storing ? summing : storing);
  }
};

struct Params {
  TensorMap activations;
  TensorMap codes;
  u32 m;
  u32 n;
  u32 steps;
  u32 cols;
  u32 stages;
  u32 loaded_bytes;    ///< Of a step. The boxes are no higher than their matrices.
  u32 prefetch_steps;  ///< Of codes, brought to L2 while the previous kernel ends.
  u32 prefetching_tiles;
  u32 clusters;
  Divisor split;
  Divisor row_vectors;
  Raster raster;  ///< With groups, each band is one share.
  i32 reads_codes_once;
  i32 is_stack;
  mma::ShareTable shares;  ///< At address 0 without groups.
  i64 scale_group_bytes;
  i64 bias_group_bytes;
  i32 scale_col_shift;
  Address scales;
  i64 scale_col_bytes;
  i64 scale_k_bytes;
  Address bias;  ///< 0 for none.
  i64 bias_bytes;
  Address out;
  i64 out_row_bytes;
  i64 out_col_bytes;
  DType bias_dtype;
  DType out_dtype;
  i32 out_aligned;  ///< Rows are contiguous, and each starts at a multiple of a vector.
  EpilogueParams epilogue;

  constexpr bool is_grouped() const { return shares.address != 0; }
};

}  // namespace fp8rt::sm90::weight_only
