// A matmul as kernel choice sees it: no addresses, and the output's contiguous dimension across.
#pragma once

#include "common/epilogue.h"
#include "core/steps.hpp"
#include "gpu/traits.hpp"

namespace fp8rt::gpu::matmul {

/// A column-major output is the row-major output of the transposed product, so the operands trade
/// places. Tiles and configurations all refer to the product in this form.
struct Oriented {
  explicit Oriented(const Matmul& step);

  bool exchanged;
  const Quantized& a;
  const Quantized& b;
  Matrix out;
};

struct Problem {
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;
  DType a = DType::e4m3fn;
  DType b = DType::e4m3fn;
  DType out = DType::bfloat16;
  Block a_block;
  Block b_block;
  bool fast_accum = false;
  bool bias = false;
  bool full_epilogue = false;  ///< It has alpha, a residual or an activation.
  /// The output has no contiguous dimension, or its bias runs down it. Only the split schedule
  /// takes these.
  bool irregular = false;
  bool exchanged = false;
  bool batch_is_k = false;

  static Problem of(const Matmul& step);

  bool operator==(const Problem&) const = default;
  void set_callers_m(i64 rows) { (exchanged ? n : m) = rows; }
  /// Whether every M must sum in one order. A sum over the batch has no row that could be kept.
  bool is_batch_invariant(const Traits& traits) const {
    return traits.batch_invariant && !batch_is_k;
  }
  bool scales_along_k() const {
    return a_block.across != Block::kWhole || b_block.across != Block::kWhole;
  }
};

size_t hash_of(const Problem& problem);

/// Whether TMA can read the matrix where it lies. Every family follows this rule, so one workspace
/// serves them all.
bool is_readable_in_place(const Matrix& matrix);

/// For a kernel that loads `vector_bytes` of the residual at once, and may compute the transpose.
EpilogueParams epilogue_params(const Matmul& step, bool exchanged, int vector_bytes);

/// How to find a row's scale: the bytes from one row of scales to the next and from one step along
/// K to the next, each 0 where the scale is shared, and the shift from a row to its row of scales.
struct ScaleSteps {
  explicit ScaleSteps(const Quantized& operand);

  i64 row_bytes;
  i64 k_bytes;
  i32 row_shift;
};

}  // namespace fp8rt::gpu::matmul
