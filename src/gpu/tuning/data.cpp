#include "gpu/tuning/data.hpp"

#include <cmath>

#include "gpu/matmul/portable.hpp"
#include "gpu/matmul/problem.hpp"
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

}  // namespace

Data::Data(Backend& backend, const Matmul& planned)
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

Matmul Data::step(i64 copy) const {
  return {.a = {a_[copy], a_scales_[copy], planned_.a.block},
          .b = {b_[copy], b_scales_[copy], planned_.b.block},
          .out = out_[0],
          .bias = bias_ ? std::optional((*bias_)[0]) : std::nullopt,
          .accumulate = planned_.accumulate,
          .fast_accum = planned_.fast_accum};
}

void Data::generate(Sequence& sequence) const {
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

void Data::reset(const Copies& output, Sequence& sequence) const {
  fill(output, planned_.accumulate ? Distribution::signed_values : Distribution::poison,
       kAddendFactor, kOut, sequence);
}

}  // namespace fp8rt::gpu::tuning
