#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

/// A block of sum_rows covers this many columns, and reads this many rows at a time.
constexpr int kSumLanes = 32;
constexpr int kSumCols = kSumLanes * kRunLength;
constexpr int kSumRows = kThreads / kSumLanes * kRunsPerThread;

/// Row i of `out` gets the sum of the i-th range of x's rows.
struct SumRowsParams {
  View x;
  View out;
  Cells cells;
  i64 rows_per_cell;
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

}  // namespace fp8rt::portable
