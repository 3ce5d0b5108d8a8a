// A matmul as kernel choice sees it: no addresses, and the output's contiguous dimension across.
#pragma once

#include "common/epilogue.h"
#include "common/mx.h"
#include "core/steps.hpp"
#include "gpu/traits.hpp"

namespace fp8rt::gpu::matmul {

/// A view of either kind of step.
struct AnyMatmul {
  // NOLINTBEGIN(*-explicit-constructor)
  AnyMatmul(const Matmul& dense) : product(dense) {}
  AnyMatmul(const GroupedMatmul& step) : product(step.product), grouped(&step) {}
  // NOLINTEND(*-explicit-constructor)

  static std::optional<AnyMatmul> in(const Step& step) {
    if (const auto* dense = std::get_if<Matmul>(&step)) return *dense;
    if (const auto* with_groups = std::get_if<GroupedMatmul>(&step)) return *with_groups;
    return std::nullopt;
  }

  const Matmul& product;
  const GroupedMatmul* grouped = nullptr;
};

/// Grouped kernels write contiguous rows, add a bias along them, and have ragged rows down them. So
/// unless its transposed product is like that, a step with another output goes through scratch.
bool needs_staged_output(const GroupedMatmul& step);

/// A column-major output is the row-major output of the transposed product, so the operands trade
/// places, unless `a` is 16-bit. Tiles and configurations all refer to the product in this form.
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
  /// The output's rows are not contiguous, or its bias runs down it. Of Hopper's FP8 kernels, only
  /// the split schedule takes these.
  bool irregular = false;
  bool exchanged = false;
  bool batch_is_k = false;

  i64 groups = 0;  ///< 0 in a dense matmul.
  Ragged ragged = Ragged::none;
  i64 expected_rows = 0;  ///< Of all ragged groups together, whose bound is M or K. At least 1.

  static Problem of(AnyMatmul any);

  bool is_weight_only() const { return is_real(a); }
  /// Unless `a` is 16-bit, it has such scales too.
  bool is_mx() const { return b_block.across == kMxLength; }
  bool is_grouped() const { return groups > 0; }
  /// Of the output.
  i64 matrices() const { return is_grouped() && ragged != Ragged::rows ? groups : 1; }
  /// The length of an average sum.
  i64 typical_k() const { return ragged == Ragged::k ? ceil_div(expected_rows, groups) : k; }
  /// The most tiles of this height that the output can have down it. Of ragged rows, only `rows`
  /// count.
  i64 most_tiles_down(i64 height, i64 rows) const;
  i64 likely_tiles_down(i64 height) const;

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

/// A float32 accumulator may truncate, and so lose 2^-23 of a sum with every 16 of K. This many
/// lose half of what docs/numerics.md allows.
constexpr i64 kLongestDirectK = 65536;

size_t hash_of(const Problem& problem);

/// Whether TMA can read the matrix where it lies. Every family follows this rule, so one workspace
/// serves them all.
bool is_readable_in_place(const Matrix& matrix);

/// For a kernel that loads `vector_bytes` of the residual at once, and may compute the transpose.
EpilogueParams epilogue_params(const Matmul& step, bool exchanged, int vector_bytes);

MatmulGroups groups_params(const GroupedMatmul& step);

/// From one group's scales of the step's `a` or `b` to the next one's. 0 where they share them.
i64 scale_group_bytes(const GroupedMatmul& step, const Quantized& operand);

/// How to find a row's scale: the bytes from one row of scales to the next and from one step along
/// K to the next, each 0 where the scale is shared, and the shift from a row to its row of scales.
struct ScaleSteps {
  explicit ScaleSteps(const Quantized& operand);

  i64 row_bytes;
  i64 k_bytes;
  i32 row_shift;
};

}  // namespace fp8rt::gpu::matmul
