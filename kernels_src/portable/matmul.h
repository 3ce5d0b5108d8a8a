#pragma once

#include "common/epilogue.h"
#include "portable/layout.h"

namespace fp8rt::portable {

/// Has K across.
struct MatmulOperand {
  View codes;
  View scales;
  BlockShape block;
  DType format;
  i32 is_real;  ///< Its codes are 16-bit values, and it has no scales.
};

struct MatmulParams {
  MatmulOperand a;
  MatmulOperand b;
  View out;
  View bias;  ///< 1 x N, or with no rows.
  Tiling tiles;
  DType out_dtype;
  DType bias_dtype;
  EpilogueParams epilogue;
  /// A library has already written the result, which is right unless the tensor scales are extreme.
  i32 only_repairs;
};

/// A block computes a square of this side.
constexpr int kMatmulTile = 64;
constexpr int kMatmulThreads = 128;

}  // namespace fp8rt::portable
