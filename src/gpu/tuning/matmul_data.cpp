#include "gpu/tuning/matmul_data.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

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
  const Matrix packed = padded_matrix(codes.dtype, codes.rows, codes.cols).stacked(codes.matrices);
  return matmul::is_readable_in_place(codes) ? unless_sparse(codes, packed) : packed;
}

Matrix scales_like(const Matrix& scales) {
  if (scales.empty()) return Matrix::dense(0, DType::float32, 1, 1);  // Of a 16-bit `a`: unread.
  const Matrix packed = scales.has_contiguous_rows()
                            ? padded_matrix(scales.dtype, scales.rows, scales.cols)
                            : padded_matrix(scales.dtype, scales.cols, scales.rows).transposed();
  return unless_sparse(scales, packed.stacked(scales.matrices));
}

/// With every row in use, and an output that `folded` can view as one matrix.
GroupedMatmul timed_form(matmul::AnyMatmul planned) {
  if (planned.grouped == nullptr) return {planned.product, {.count = 0}};
  GroupedMatmul step = *planned.grouped;
  Matmul& product = step.product;
  const matmul::Problem problem = matmul::Problem::of(planned);
  step.groups.counts = 0;
  if (step.ragged == Ragged::rows) product.a = product.a.row_range(0, problem.expected_rows);
  if (step.ragged != Ragged::none) step.groups.rows = step.groups.expected_rows;
  const i64 rows = problem.exchanged ? product.n() : product.m();
  product.out = Matrix::dense(0, problem.out, rows, problem.n).stacked(product.out.matrices);
  if (problem.exchanged) product.out = product.out.transposed();
  return step;
}

Matrix folded(const Matrix& stack) {
  if (!stack.is_stack()) return stack;
  const Matrix upright = stack.has_contiguous_rows() ? stack : stack.transposed();
  return Matrix::dense(stack.address, stack.dtype, upright.rows * stack.matrices, upright.cols);
}

/// Routing is uneven: the largest of these groups has about three times the mean.
std::vector<RowGroup> skewed_groups(const Groups& groups) {
  constexpr double kGoldenRatio = std::numbers::phi;
  constexpr double kLogRange = 3;
  std::vector<double> shares(static_cast<size_t>(groups.count));
  double index = 0;
  for (double& share : shares) share = std::exp(kLogRange * std::fmod(++index * kGoldenRatio, 1));
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  std::vector<RowGroup> bounds;
  i64 start = 0;
  for (const double share : shares) {
    const i64 end = std::llround(share / shares.back() * static_cast<double>(groups.rows));
    bounds.push_back({std::ssize(bounds), start, end - start});
    start = end;
  }
  return bounds;
}

i64 elements_of(const Quantized& operand) {
  return operand.codes.elements() * operand.codes.matrices;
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
  return 5.2e-3 *
         std::max(1.0, static_cast<double>(problem.ragged == Ragged::k ? problem.expected_rows
                                                                       : problem.k) /
                           4096);
}

}  // namespace

MatmulData::MatmulData(Backend& backend, matmul::AnyMatmul planned)
    : planned_(timed_form(planned)),
      groups_(skewed_groups(planned_.groups)),
      copies_(copies_to_rotate(elements_of(planned_.product.a) + elements_of(planned_.product.b))),
      a_(backend, operand_like(planned_.product.a.codes), copies_),
      a_scales_(backend, scales_like(planned_.product.a.scales), copies_),
      b_(backend, operand_like(planned_.product.b.codes), copies_),
      b_scales_(backend, scales_like(planned_.product.b.scales), copies_),
      out_(backend, planned_.product.out),
      exact_(backend, in_float32(planned_.product.out)) {
  if (planned_.product.bias) bias_.emplace(backend, *planned_.product.bias);
  if (planned_.ragged == Ragged::none) return;
  std::vector<i32> ends;
  ends.reserve(groups_.size());
  for (const RowGroup& group : groups_) ends.push_back(static_cast<i32>(group.start + group.size));
  const Buffer& buffer = ends_.emplace(backend, std::span(ends).size_bytes());
  backend.upload(buffer.address(), ends.data(), buffer.bytes(), OwnedStream(backend).value());
  planned_.groups.ends = buffer.address();
}

Matmul MatmulData::product(i64 copy) const {
  const Matmul& planned = planned_.product;
  return {.a = {a_[copy], a_scales_[copy], planned.a.block},
          .b = {b_[copy], b_scales_[copy], planned.b.block},
          .out = out_[0],
          .bias = bias_ ? std::optional((*bias_)[0]) : std::nullopt,
          .accumulate = planned.addend().has_value(),
          .fast_accum = planned.fast_accum,
          // These need the same kernel as any others, and keep the result's size and its error.
          .alpha = planned.alpha != 1 ? -1.0F : 1.0F,
          .activation = planned.activation ? std::optional(Activation::silu) : std::nullopt};
}

GroupedMatmul MatmulData::with_groups(Matmul product) const {
  return {std::move(product), planned_.groups, planned_.ragged, planned_.zeroes_unused_rows};
}

Step MatmulData::step(i64 copy, const std::string& config) const {
  Matmul matmul = product(copy);
  matmul.config = config;
  return groups_.empty() ? Step(matmul) : with_groups(matmul);
}

matmul::Problem MatmulData::problem() const {
  return groups_.empty() ? matmul::Problem::of(planned_.product) : matmul::Problem::of(planned_);
}

Matrix MatmulData::result() const { return folded(out_[0]); }

Matrix MatmulData::exact() const { return folded(exact_[0]); }

void MatmulData::generate(Sequence& sequence) const {
  // The product's elements are then about 1 at any K, which suits float16 and the check's limits.
  const float factor = 1 / (portable::kTypicalSigned * portable::kTypicalScale *
                            std::pow(static_cast<float>(problem().typical_k()), 0.25F));
  const float a_factor = planned_.product.is_weight_only() ? factor * portable::kTypicalScale : 1;
  fill(a_, Distribution::signed_values, a_factor, kA, sequence);
  fill(b_, Distribution::signed_values, 1, kB, sequence);
  fill(a_scales_, Distribution::scales, factor, kAScales, sequence);
  fill(b_scales_, Distribution::scales, factor, kBScales, sequence);
  if (bias_) fill(*bias_, Distribution::signed_values, kAddendFactor, kBias, sequence);

  reset(exact_, sequence);
  Matmul reference = product(0);
  reference.out = exact_[0];
  if (groups_.empty()) lower_portable(reference, sequence);
  for (RowGroup group : groups_) {
    // The padding is random too.
    if (planned_.ragged == Ragged::k) group.size = round_up(group.size, Groups::kSlot);
    const Matmul part = with_groups(reference).of(group);
    if (!part.out.empty()) lower_portable(part, sequence);
  }
}

void MatmulData::reset(const Copies& output, Sequence& sequence) const {
  fill(output, planned_.product.addend() ? Distribution::signed_values : Distribution::poison,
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
  const i64 elements = problem.matrices() * problem.m * problem.n;
  if (compared != elements || !std::isfinite(exact_squares)) {
    fail(FP8RT_INTERNAL, "the tuner's check is broken: it compared ", compared, " of ", elements,
         " elements, with a reference whose norm is ", std::sqrt(exact_squares));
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
