#include "gpu/matmul/problem.hpp"

#include <algorithm>
#include <bit>

namespace fp8rt::gpu::matmul {

bool needs_staged_output(const GroupedMatmul& step) {
  const Matmul& product = step.product;
  return !product.out.has_contiguous_rows() &&
         (!Oriented(product).exchanged || product.bias || step.ragged == Ragged::rows);
}

Oriented::Oriented(const Matmul& step)
    : exchanged(!step.is_weight_only() && !step.out.has_contiguous_rows() &&
                step.out.transposed().has_contiguous_rows()),
      a(exchanged ? step.b : step.a),
      b(exchanged ? step.a : step.b),
      out(exchanged ? step.out.transposed() : step.out) {}

namespace {

Problem dense_problem(const Matmul& step) {
  const Oriented view(step);
  Problem problem{.m = view.out.rows,
                  .n = view.out.cols,
                  .k = step.k(),
                  .a = view.a.codes.dtype,
                  .b = view.b.codes.dtype,
                  .out = view.out.dtype,
                  .a_block = view.a.block,
                  .b_block = view.b.block,
                  .bias = step.bias.has_value(),
                  .full_epilogue = step.addend() || step.has_alpha_or_activation(),
                  .irregular = !view.out.has_contiguous_rows() || (view.exchanged && step.bias),
                  .exchanged = view.exchanged,
                  .batch_is_k = step.batch_is_k};
  problem.fast_accum = step.fast_accum && !problem.scales_along_k() && !problem.is_weight_only();
  return problem;
}

}  // namespace

Problem Problem::of(AnyMatmul any) {
  if (any.grouped == nullptr) return dense_problem(any.product);
  Matmul product = any.product;
  if (needs_staged_output(*any.grouped)) product.out.col_stride = 1;
  Problem problem = dense_problem(product);
  problem.groups = any.grouped->groups.count;
  problem.ragged = any.grouped->ragged;
  problem.expected_rows = std::max<i64>(any.grouped->groups.expected_rows, 1);
  return problem;
}

i64 Problem::most_tiles_down(i64 height, i64 rows) const {
  if (ragged != Ragged::rows) return ceil_div(m, height) * matrices();
  return std::min(rows, (rows + groups * (height - 1)) / height);
}

i64 Problem::likely_tiles_down(i64 height) const {
  if (ragged != Ragged::rows) return most_tiles_down(height, m);
  // A group that has rows takes a tile, and on average leaves half of its last one empty.
  const i64 used = std::min(groups, expected_rows);
  return std::max(used, ceil_div(expected_rows, height) + used / 2);
}

size_t hash_of(const Problem& problem) {
  constexpr size_t kMultiplier = 1000003;
  size_t hash = 0;
  for (const i64 size : {problem.m, problem.n, problem.k, problem.expected_rows}) {
    hash = hash * kMultiplier + static_cast<size_t>(size);
  }
  return hash;
}

bool is_readable_in_place(const Matrix& matrix) {
  constexpr i64 kAlignment = 16;
  constexpr i64 kLongestPitch = i64{1} << 40;
  const i64 pitch = matrix.pitch_bytes();
  return matrix.has_aligned_rows(kAlignment) && matrix.matrix_bytes() >= 0 &&
         matrix.matrix_bytes() < kLongestPitch &&
         (matrix.rows == 1 ||
          (pitch >= matrix.cols * size_of(matrix.dtype) && pitch < kLongestPitch));
}

EpilogueParams epilogue_params(const Matmul& step, bool exchanged, int vector_bytes) {
  EpilogueParams params{.alpha = step.alpha,
                        .activates = step.activation ? 1 : 0,
                        .activation = step.activation.value_or(Activation{})};
  if (const std::optional<Matrix> addend = step.addend()) {
    const Matrix residual = exchanged ? addend->transposed() : *addend;
    params.residual = {.address = residual.address,
                       .row_bytes = residual.pitch_bytes(),
                       .col_bytes = residual.cols > 1 ? residual.transposed().pitch_bytes() : 0,
                       .aligned = residual.has_aligned_rows(vector_bytes) ? 1 : 0,
                       .beta = step.beta};
  }
  return params;
}

MatmulGroups groups_params(const GroupedMatmul& step) {
  return {.ends = step.groups.ends,
          .counts = step.groups.counts,
          .count = static_cast<i32>(step.groups.count),
          .rows = static_cast<i32>(step.groups.rows),
          .ragged = step.ragged,
          .clears = step.ragged == Ragged::k ? !step.product.accumulate : step.zeroes_unused_rows};
}

i64 scale_group_bytes(const GroupedMatmul& step, const Quantized& operand) {
  const bool has_column_for_each = step.ragged == Ragged::k && operand.block == kRowBlock;
  return has_column_for_each ? operand.scales.transposed().pitch_bytes()
                             : operand.scales.matrix_bytes();
}

ScaleSteps::ScaleSteps(const Quantized& operand)
    : row_bytes(operand.block.down == Block::kWhole ? 0 : operand.scales.pitch_bytes()),
      k_bytes(operand.block.across == Block::kWhole ? 0
                                                    : operand.scales.transposed().pitch_bytes()),
      row_shift(std::countr_zero(static_cast<u32>(std::max(operand.block.down, 1)))) {}

}  // namespace fp8rt::gpu::matmul
