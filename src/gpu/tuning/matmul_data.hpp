// The tuner's own operands for a matmul, its reference, and how close an answer must come.
#pragma once

#include <optional>

#include "gpu/matmul/problem.hpp"
#include "gpu/sequence.hpp"
#include "gpu/tuning/copies.hpp"
#include "portable/compare.h"

namespace fp8rt::gpu::tuning {

class MatmulData {
 public:
  /// `planned` has no fused output. Its addresses tell only of alignment.
  MatmulData(Backend& backend, const Matmul& planned);

  /// Of the operands. Calls that take them in turn find none of them in the L2 cache.
  i64 copies() const { return copies_; }
  Matmul step(i64 copy) const;
  /// The float32 answer for the first copy.
  Matrix exact() const { return exact_[0]; }

  /// Fills the inputs, and computes `exact` without tensor cores.
  void generate(Sequence& sequence) const;
  /// Poisons the output, or puts back what the product is added to.
  void reset_output(Sequence& sequence) const { reset(out_, sequence); }

 private:
  void reset(const Copies& output, Sequence& sequence) const;

  Matmul planned_;
  i64 copies_;
  Copies a_;
  Copies a_scales_;
  Copies b_;
  Copies b_scales_;
  std::optional<Copies> bias_;
  Copies out_;
  Copies exact_;
};

/// What is wrong with the answer that was compared, or "". Its elements are typically about 1.
std::string describe_mismatch(std::span<const portable::ErrorSum> error_sums,
                              const matmul::Problem& problem);

}  // namespace fp8rt::gpu::tuning
