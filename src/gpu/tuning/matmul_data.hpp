// The tuner's own operands for a matmul, its reference, and how close an answer must come.
#pragma once

#include <optional>
#include <vector>

#include "gpu/matmul/problem.hpp"
#include "gpu/sequence.hpp"
#include "gpu/tuning/copies.hpp"
#include "portable/compare.h"

namespace fp8rt::gpu::tuning {

class MatmulData {
 public:
  /// `planned` has no fused output. Its addresses tell only of alignment.
  MatmulData(Backend& backend, matmul::AnyMatmul planned);

  /// Of the operands. Calls that take them in turn find none of them in the L2 cache.
  i64 copies() const { return copies_; }
  Matmul product(i64 copy) const;
  Step step(i64 copy, const std::string& config) const;
  /// That of the step, which with ragged groups has only the rows that were expected.
  matmul::Problem problem() const;
  /// The output, and the float32 answer for the first copy. A stack is folded into one matrix.
  Matrix result() const;
  Matrix exact() const;

  /// Fills the inputs, and computes `exact` without tensor cores.
  void generate(Sequence& sequence) const;
  /// Poisons the output, or puts back what the product is added to.
  void reset_output(Sequence& sequence) const { reset(out_, sequence); }

 private:
  GroupedMatmul with_groups(Matmul product) const;
  void reset(const Copies& output, Sequence& sequence) const;

  GroupedMatmul planned_;  ///< A dense one has no groups.
  std::vector<RowGroup> groups_;
  std::optional<Buffer> ends_;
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
