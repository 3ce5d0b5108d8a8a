#pragma once

#include "portable/cast.h"

namespace fp8rt::portable {

/// Divides a matrix into patches of kRunLength runs, each of which one thread takes whole.
/// Consecutive patches fill a strip, from left to right and then down, and strips fill the matrix
/// in the same order.
struct Strips {
  u32 across;
  i32 log2_width;   ///< In patches.
  i32 log2_height;  ///< In patches.
  /// A patch's runs lie one above the other. Otherwise they lie in one row, a strip's width apart.
  i32 square;
};

/// Which blocks find the tensor's amax together, if the launch must.
enum class Venue : i32 { none, block, cluster, grid };

constexpr int kPatchThreads = 512;  ///< The most in a block.

/// A tensor with one scale, and an output of either orientation or of both.
struct PatchJob {
  View x;
  Strips strips;
  CastScaler scaler;
  View by_rows;     ///< With no rows if it is absent, as is the next.
  View by_columns;  ///< Shaped like x's transpose.
  Address scales[2];
  u32 blocks;
  i32 turns;    ///< The patches of each thread.
  i32 kept;     ///< How many of them wait in shared memory for the amax.
  i32 x_wraps;  ///< As in `load_runs`.
};

struct CastPatchesParams {
  /// The second has the blocks after the first's, if any, and then the same kind of scaler. It
  /// cannot be in a cluster.
  PatchJob jobs[2];
  Venue venue;
};

}  // namespace fp8rt::portable
