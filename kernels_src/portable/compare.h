#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

struct Mismatch {
  /// The distance beyond what rounding explains; infinite if either value is not finite.
  float error;
  float got;
  float exact;
  i32 row;
  i32 col;
};

/// What one block found.
struct ErrorSum {
  i64 compared;
  float error_squares;
  float exact_squares;
  Mismatch worst;
};

struct CompareParams {
  View got;
  View exact;    ///< Of float32.
  Tiling tiles;  ///< Each is kThreads elements of a row.
  Address error_sums;
  DType dtype;
  float rounding;  ///< The relative error that `dtype` itself explains.
  i32 flipped;     ///< The views are transposed, so a mismatch's place is to be turned back.
};

}  // namespace fp8rt::portable
