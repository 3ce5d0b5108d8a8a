#include "gpu/tuning/matmul_data.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "gpu/matmul/portable.hpp"
#include "gpu/tuning/kernels.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using portable::Distribution;

/// Makes a bias or an earlier output about half the product's size, so neither hides the other.
constexpr float kAddendFactor = 0.25F;

enum Seed : u32 { kA = 1, kAScales, kB, kBScales, kBias, kOut };

/// Repacking costs every configuration the same, so an operand is made as the kernel would get it.
Matrix operand_like(const Matrix& codes) {
  const Matrix packed = padded_matrix(codes.dtype, codes.rows, codes.cols);
  return matmul::is_readable_in_place(codes) ? unless_sparse(codes, packed) : packed;
}

Matrix scales_like(const Matrix& scales) {
  return unless_sparse(scales,
                       scales.has_contiguous_rows()
                           ? padded_matrix(scales.dtype, scales.rows, scales.cols)
                           : padded_matrix(scales.dtype, scales.cols, scales.rows).transposed());
}

Matrix in_float32(Matrix matrix) {
  matrix.address = 0;
  matrix.dtype = DType::float32;
  return matrix;
}

void fill(const Copies& copies, Distribution distribution, float factor, Seed seed,
          Sequence& sequence) {
  fill_random(copies.extent(), copies.dtype(), distribution, factor, seed, sequence);
}

/// A few elements may all cancel to nearly nothing, so the norm counts this many typical ones more.
constexpr double kTypicalElements = 256;

/// One wrong element is lost in the norm of millions, so each has a limit too. An honest error is
/// the product of two random sizes, a partial sum's and a rounding's, and so has a long tail.
constexpr double kWorstOverNorm = 32;

double norm_limit(const matmul::Problem& problem) {
  if (!problem.fast_accum) return 1e-3;
  // Twice the limit of docs/numerics.md, which is stated for normal data and K = 4096 alone.
  // Truncating errs at most in proportion to K.
  return 5.2e-3 * std::max(1.0, static_cast<double>(problem.k) / 4096);
}

}  // namespace

MatmulData::MatmulData(Backend& backend, const Matmul& planned)
    : planned_(planned),
      copies_(copies_to_rotate(planned.a.codes.elements() + planned.b.codes.elements())),
      a_(backend, operand_like(planned.a.codes), copies_),
      a_scales_(backend, scales_like(planned.a.scales), copies_),
      b_(backend, operand_like(planned.b.codes), copies_),
      b_scales_(backend, scales_like(planned.b.scales), copies_),
      out_(backend, planned.out),
      exact_(backend, in_float32(planned.out)) {
  if (planned.bias) bias_.emplace(backend, *planned.bias);
}

Matmul MatmulData::step(i64 copy) const {
  return {.a = {a_[copy], a_scales_[copy], planned_.a.block},
          .b = {b_[copy], b_scales_[copy], planned_.b.block},
          .out = out_[0],
          .bias = bias_ ? std::optional((*bias_)[0]) : std::nullopt,
          .accumulate = planned_.addend().has_value(),
          .fast_accum = planned_.fast_accum,
          // These need the same kernel as any others, and keep the result's size and its error.
          .alpha = planned_.alpha != 1 ? -1.0F : 1.0F,
          .activation = planned_.activation ? std::optional(Activation::silu) : std::nullopt};
}

void MatmulData::generate(Sequence& sequence) const {
  // The product's elements are then about 1 at any K, which suits float16 and the check's limits.
  const float factor = 1 / (portable::kTypicalSigned * portable::kTypicalScale *
                            std::pow(static_cast<float>(planned_.k()), 0.25F));
  fill(a_, Distribution::signed_values, 1, kA, sequence);
  fill(b_, Distribution::signed_values, 1, kB, sequence);
  fill(a_scales_, Distribution::scales, factor, kAScales, sequence);
  fill(b_scales_, Distribution::scales, factor, kBScales, sequence);
  if (bias_) fill(*bias_, Distribution::signed_values, kAddendFactor, kBias, sequence);

  reset(exact_, sequence);
  Matmul reference = step(0);
  reference.out = exact();
  lower_portable(reference, sequence);
}

void MatmulData::reset(const Copies& output, Sequence& sequence) const {
  fill(output, planned_.addend() ? Distribution::signed_values : Distribution::poison,
       kAddendFactor, kOut, sequence);
}

std::string describe_mismatch(std::span<const portable::ErrorSum> error_sums,
                              const matmul::Problem& problem) {
  i64 compared = 0;
  double error_squares = 0;
  double exact_squares = kTypicalElements;
  portable::Mismatch worst{};
  for (const portable::ErrorSum& error_sum : error_sums) {
    compared += error_sum.compared;
    error_squares += error_sum.error_squares;
    exact_squares += error_sum.exact_squares;
    if (error_sum.worst.error > worst.error) worst = error_sum.worst;
  }
  if (compared != problem.m * problem.n || !std::isfinite(exact_squares)) {
    fail(FP8RT_INTERNAL, "the tuner's check is broken: it compared ", compared, " of ",
         problem.m * problem.n, " elements, with a reference whose norm is ",
         std::sqrt(exact_squares));
  }

  const double limit = norm_limit(problem);
  const double norm = std::sqrt(error_squares / exact_squares);
  const double typical =
      std::sqrt(exact_squares / (static_cast<double>(compared) + kTypicalElements));
  const double worst_limit = kWorstOverNorm * limit * typical;
  if (norm <= limit && worst.error <= worst_limit) return "";
  return concat("its answer is wrong: the relative error is ", norm, " (limit ", limit,
                "), and out[", worst.row, ", ", worst.col, "] is ", double{worst.got},
                " in place of ", double{worst.exact}, " (limit ", worst_limit, " apart)");
}

}  // namespace fp8rt::gpu::tuning
