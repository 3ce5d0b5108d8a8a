// The arguments of the kernels that copy, dequantize, sum columns and keep scalers.
#pragma once

#include "common/scaler_state.h"
#include "portable/layout.h"

namespace fp8rt::portable {

/// A copy's grid has a layer for each matrix of a stack.
struct StackSteps {
  i64 x_bytes = 0;
  i64 out_bytes = 0;

  template <class Params>
  constexpr Params at(Params params, i64 matrix) const {
    params.x.address += static_cast<u64>(matrix * x_bytes);
    params.out.address += static_cast<u64>(matrix * out_bytes);
    return params;
  }
};

struct CopyRowsParams {
  View x;
  View out;
  Teams teams;
  StackSteps stacks;
};

struct CopyTilesParams {
  View x;
  View out;  ///< Has x's columns as its rows.
  Tiling tiles;
  StackSteps stacks;
};

struct ToFnuzParams {
  View x;
  Teams teams;
  DType dtype;  ///< That of scales, or else the codes'.
};

struct DequantizeParams {
  View codes;
  View scales;
  View out;
  Teams teams;
  BlockShape block;
  DType format;
  i32 is_mx;
};

struct FillParams {
  View out;  ///< One row of float32.
  float value;
  i64 kept = -1;  ///< The index of one that stays as it is.
};

/// Row i of `out` gets the sum of the i-th range of x's rows.
struct SumRowsParams {
  View x;
  View out;
  Tiling tiles;
  i64 rows_per_tile;
  i32 log2_lanes;  ///< The vectors across a tile, which has at most kThreads columns.
  DType out_dtype;
  i32 accumulate;
};

struct ScaleColumnsParams {
  View x;
  View factors;
  View out;
  Teams teams;
};

struct LiveScalesParams {
  View codes;
  View scales;
  View out;
  u32 value_bits;  ///< Those that are clear in the codes of zero.
};

/// For the kernels `update` and `gather`.
struct GroupParams {
  Address table;  ///< Of `count` entries, or 0 for `single`.
  i64 count;
  ScalerEntry single;
  View amaxes;  ///< 1 x count. In an update it has no rows if it is absent.
};

}  // namespace fp8rt::portable
