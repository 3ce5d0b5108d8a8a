// The arguments of the kernels for norms and activations. A view that is absent has no columns.
#pragma once

#include "common/activation.h"
#include "portable/quantize.h"

namespace fp8rt::portable {

/// A team of threads takes a row, one segment at a time, of which each thread holds
/// kVectorsPerThread vectors. A team is a power of two from kSharers to a warp, or the whole block.
struct RowTeams {
  i64 rows;
  i64 cols;
  i64 groups;  ///< Of the rows that a block takes at once. There is at least one.
  i64 segments;
  i32 size;
  i32 per_block;
  i32 log2_span;  ///< A thread's number, shifted by this, is its team's.
  i32 ahead;      ///< A team that reads a row has L2 fetch the one so many further on.
};

/// The threads that hold a block of 1x128 between them.
constexpr int kSharers = threads_per_scale(kBlockLength);

/// One result of a kernel. Its FP8 outputs are as in CastTilesParams.
struct ResultParams {
  View values;
  CastOutput by_rows;
  CastOutput by_columns;  ///< Only in `activation_tiles`.
  CastScaler scaler;
  /// In a launch that finds the amax for a tensor's scale: a float for each block.
  Address partial_amaxes;
  i32 has_fp8;
  i32 is_e5m2;
};

/// A norm's weight or bias, or address 0.
struct ColumnValues {
  Address address;
  i64 stride;
  DType dtype = DType::bfloat16;
  float offset;  ///< Is added to each.
};

struct NormParams {
  RowTeams teams;
  View x;
  View addend;  ///< The residual, or in backward its gradient.
  ColumnValues weight;
  float epsilon;
  float per_column;  ///< 1 / cols.
  i32 centers;
  /// The launch only finds the amaxes that the next one needs, if it will.
  i32 measures;
  /// Shared memory holds a row of several segments, or in backward the partial sums.
  i32 caches;
  // Forward.
  ColumnValues bias;
  View sum;
  // Backward.
  View grad_y;
  /// For grad_weight and grad_bias: float32, with a row of whole segments for each block.
  View partials[2];
  ResultParams result;
};

/// The 16-byte parts of shared memory that hold a short row's weights, or its biases, as floats.
constexpr i32 staged_quads(const RowTeams& teams) {
  return round_up(teams.size, 32) * kVectorsPerThread * kVectorLength / 4;
}

struct CastLongRowsParams {
  RowTeams teams;
  View x;
  ResultParams result;
  View factors;  ///< For `cast_scaled_rows`.
};

/// Forward has the result y. Backward has grad_x, grad_up and y.
constexpr int results_of_activation(bool backward) { return backward ? 3 : 1; }

/// Of `activation_rows`. Backward needs more registers than two blocks of kThreads could have.
constexpr int largest_activation_team(bool backward) { return backward ? kThreads / 2 : kThreads; }

struct ActivationParams {
  RowTeams teams;  ///< For `activation_rows`.
  Tiling tiles;    ///< For the other two.
  View x;
  View up;
  View grad_y;
  Activation kind;
  float clamp;
  /// For `activation_amax`, the amaxes of rows are those `by_rows`, and of columns `by_columns`.
  ResultParams results[results_of_activation(true)];
};

/// No kernel here has more static shared memory than this.
constexpr int kRowsStaticBytes = 1 << 10;
constexpr int kTilesStaticBytes = 37 << 10;

/// A tile of `activation_amax` has kTileSide rows, and a vector for each of this many lanes.
constexpr int kAmaxLanes = 32;

/// The blocks of `activation_amax` that an SM has registers for.
constexpr int resident_amax_blocks(DType input, bool backward) {
  if (backward) return input == DType::bfloat16 ? 2 : 1;
  return size_of(input) == 2 ? 3 : 1;
}

}  // namespace fp8rt::portable
