#pragma once

#include "common/epilogue.h"
#include "portable/layout.h"

namespace fp8rt::portable {

/// Scales and biases are single rows. A view that is absent has no rows.
struct FinishSumsParams {
  View sums;  ///< float32, with rows of whole, aligned vectors. It may be wider than `out`.
  View out;
  View residual;
  View row_scales;
  View col_scales;
  View row_bias;
  View col_bias;
  Tiling tiles;
  DType bias_dtype;
  EpilogueParams epilogue;  ///< Of its residual, only beta counts.
};

/// A tile. Each thread takes one vector in each of a few rows, which share their columns' scales.
constexpr int kFinishThreadsAcross = 32;
constexpr int kFinishCols = kFinishThreadsAcross * kVectorLength;
constexpr int kFinishRows = kThreads / kFinishThreadsAcross * kVectorsPerThread;

}  // namespace fp8rt::portable
