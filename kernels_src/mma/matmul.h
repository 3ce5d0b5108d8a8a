// The run-time arguments of the mma.sync, MFMA and WMMA matmuls.
#pragma once

#include "common/epilogue.h"
#include "mma/groups.h"
#include "mma/tile.h"

namespace fp8rt::mma {

struct Operand {
  Address codes;  ///< Each row is contiguous, and starts at a multiple of kChunkBytes.
  i64 pitch;
  Address scales;
  i64 scale_row_bytes;  ///< 0 where all rows share a scale.
  i64 scale_k_bytes;    ///< 0 where the scale is constant along K.
  Address bias;         ///< A value for each of this operand's rows, or 0.
  i64 bias_bytes;
  DType bias_dtype;
  i32 scale_row_shift;  ///< 7 where 128 rows share a scale.
  i32 rows;
  // From one group's to the next.
  i64 codes_group_bytes;
  i64 scale_group_bytes;
  i64 bias_group_bytes;
};

/// Columns that a thread stores at once.
constexpr int kStoreWidth = 4;

struct Output {
  Address address;
  i64 row_bytes;
  i64 col_bytes;
  i64 group_bytes;
  DType dtype;
  i32 aligned;  ///< Rows are contiguous, and each starts at a multiple of a vector store.
  EpilogueParams epilogue;
};

struct MatmulParams {
  Operand lhs;
  Operand rhs;
  Output out;
  u32 k;
  u32 tiles_down;  ///< Of one matrix. Over ragged rows, the shares take their place.
  u32 tiles_across;
  /// Blocks go down this many rows of tiles before they move across, so that those running together
  /// share their operands in L2. At most `tiles_down`.
  u32 band;
  u32 matrices;  ///< Of a batch, or 1.
  Ragged ragged;
  ShareTable shares;
};

}  // namespace fp8rt::mma
