// The arguments of the kernels for stacks, ragged groups and the routing of tokens to experts.
#pragma once

#include "common/activation.h"
#include "portable/quantize.h"

namespace fp8rt::portable {

// ---- Ragged groups

struct RowRange {
  i32 first;
  i32 count;
};

/// As the caller gave them, so not yet clamped.
struct RaggedGroups {
  Address ends;
  Address counts;  ///< Or 0.
  i32 count;
  i32 rows;
};

/// Up to kTileSide consecutive rows of one group. Every group has a slot, even if it has no rows.
struct alignas(kAccessBytes) Slot {
  RowRange rows;
  i32 group;   ///< Negative in a slot that is not used.
  i32 number;  ///< Among all slots, or in a stack among its matrix's.
};

struct FindSlotsParams {
  RaggedGroups groups;
  Address slots;
  Address slots_of_groups;  ///< A Slot for each group, whose rows are the slots that it fills.
  Address amaxes;           ///< Floats to set to zero.
  i64 amax_count;
};

// ---- Quantizing them, and stacks

/// The slots of ragged groups, or without a table those of a stack. A tile is kTileSide columns of
/// a slot, and a block takes `depth` of them, `blocks.across` apart. So blocks that lie side by
/// side cover a band of columns, and all slots of one band come before the next.
struct SlotTiling {
  Tiling blocks;
  Address table;
  u32 slots;
  u32 depth;
  u32 slots_of_matrix;
  i32 rows_of_matrix;
};

/// A matrix in which each slot has a part. Strides count elements, and one of 0 makes rows,
/// columns, slots or groups share an element.
struct SlotView {
  Address address;
  i64 group_stride;
  i64 slot_stride;
  i64 first_row_stride;
  i64 row_stride;
  i64 col_stride;
};

/// A column of the scales or the amaxes stands for a tile's width, unless blocks run down columns.
/// The scales of an output that is absent are at address 0.
struct SlotOutput {
  SlotView codes;
  SlotView scales;
  SlotView amaxes;  ///< Of blocks that are larger than a tile.
  i32 is_aligned;   ///< The codes' rows are whole, aligned vectors.
  i32 is_column_major;
  i32 is_padded;  ///< Zeros fill the slot after its rows.
};

struct SlotResult {
  /// The first has blocks along rows and the second down columns, unless `has_lines` is clear: then
  /// a whole tile has one scale.
  SlotOutput outs[2];
  i32 has_lines;
  i32 is_measured;  ///< The outputs have amaxes.
  i32 is_e5m2;
  CastScaler scaler;
};

/// The routing of tokens, each of which makes `top_k` pairs with experts.
struct Routes {
  Address rows;   ///< int32: each pair's sorted row, or -1.
  Address pairs;  ///< int32: each sorted row's pair.
  i32 tokens;
  i32 top_k;
};

/// A matrix of any real dtype.
struct RealView {
  View view;  ///< Has no rows if it is absent.
  DType dtype = DType::float32;
};

struct SlotInput {
  View x;
  i64 matrix_stride;
  Routes routes;   ///< If it has pairs, a row is read from its token's row of x.
  i32 is_aligned;  ///< x's rows are whole, aligned vectors.
};

struct CastGroupsParams {
  SlotTiling tiling;
  SlotInput input;
  i32 measures;  ///< The launch only raises the amaxes.
  SlotResult result;
};

/// Sums the columns of each slot, which may be of any height, into that row of `out`.
struct SumGroupsParams {
  SlotTiling tiling;
  SlotInput input;
  RealView weights;
  RealView out;
  i32 accumulate;
};

struct ScaleGroupsParams {
  SlotTiling tiling;
  SlotInput input;
  View factors;
  View out;
};

struct ActivateGroupsParams {
  SlotTiling tiling;
  View x;
  View up;  ///< Has no columns unless the activation is gated.
  View grad_y;
  Activation kind;
  float clamp;
  i32 is_aligned;  ///< As in SlotInput, for all three.
  i32 measures;    ///< As in CastGroupsParams.
  Routes routes;
  RealView weights;
  View dots;  ///< float32: each row's grad_y . y, within each tile across. It may have no rows.
  /// The launch has FP8 `results`, and shared memory for two tiles.
  i32 caches;
  View values[3];         ///< The gradients of x and of up, and the weighted y.
  SlotResult results[2];  ///< Both gradients side by side, and the weighted y.
};

/// No kernel of slots has more static shared memory than this.
constexpr int kSlotsStaticBytes = 35 << 10;

// ---- Routing

/// Sorting few pairs takes one launch, in which this many threads place a pair or end an expert.
constexpr int kFewPairs = 2048;
constexpr int kLanesOfPair = 32;

/// Sorting many takes three, a counting sort over chunks of pairs.
enum class RoutePass : i32 { few = 1, count = 2, scan = 4, place = 8 };

struct RouteParams {
  RoutePass pass = RoutePass::few;
  View ids;
  i32 ids_are_wide;  ///< int64, and not int32.
  i32 experts;
  Routes routes;
  Address ends;
  u32 chunks;
  u32 pairs_of_chunk;  ///< A multiple of kThreads.
  Address counts;      ///< int32 [experts, chunks], and then a total for each expert.
};

struct DispatchParams {
  View x;
  Teams teams;  ///< A row under one scale fits a team's segment.
  Routes routes;
  CastOutput out;
  CastScaler scaler;
  i32 is_e5m2;
};

struct CombineParams {
  View x;
  View out;
  Tiling tiles;
  i32 log2_team;  ///< Each of a team's threads takes one vector of a token.
  i32 is_aligned;
  Routes routes;
  RealView weights;
};

struct SumDotsParams {
  View dots;
  Routes routes;
  RealView out;
  // If `bias` has rows, a warp takes each pair, and adds its token's `grad_out` . its expert's
  // bias.
  RealView grad_out;
  RealView bias;
  Address ends;
};

}  // namespace fp8rt::portable
