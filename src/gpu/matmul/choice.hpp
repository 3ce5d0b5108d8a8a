// A configuration of any family of matmul kernels.
#pragma once

#include <variant>

#include "gpu/matmul/cublaslt/config.hpp"
#include "gpu/matmul/hopper/config.hpp"
#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/weight_only/config.hpp"

namespace fp8rt::gpu::matmul {

template <Family... Configs>
using OneOf = std::variant<Configs...>;

/// A problem goes to the first that supports it, and a line to the first that owns it. The last
/// takes all.
using Families = OneOf<CublasLtConfig, WeightOnlyConfig, HopperConfig, MmaConfig>;

/// An empty sum is the portable kernel's, which has no configurations.
inline bool has_choices(AnyMatmul step) { return step.product.k() > 0; }

/// Whether the family that the step runs on can quantize its output.
bool writes_fp8(AnyMatmul step, const Traits& traits);

std::vector<const KernelFamily*> kernel_families();

class Choice {
 public:
  template <Family Config>
  Choice(const Config& config) : config_(config) {}  // NOLINT(*-explicit-constructor)

  // As family.hpp describes them, for the family that the step runs on.
  static Choice choose(AnyMatmul step, const Traits& traits);
  /// Among fp8rt's own kernels, which stand behind cuBLASLt and are tuned beside it.
  static Choice choose_own(AnyMatmul step, const Traits& traits);
  static std::vector<Choice> shortlist(AnyMatmul step, const Traits& traits);
  static Candidates<Choice> candidates(AnyMatmul step, const Traits& traits, Space space);
  static Choice parse(std::string_view line, const Traits& traits);
  std::optional<Obstacle> kernel_obstacle(const Problem& problem, const Traits& traits) const;
  std::optional<Obstacle> obstacle(const Problem& problem, const Traits& traits) const;
  Kernel kernel(const Problem& problem) const;
  /// That, and any that may run with it.
  std::vector<Kernel> kernels(const Problem& problem) const;
  void launch(AnyMatmul step, Sequence& sequence) const;

  // A fused FP8 output has the bits of the float32 call, quantized. So the two share the
  // heuristic's choice and one winner, which must serve both calls or neither.

  /// What this choice for the float32 call becomes for an output of this dtype.
  Choice for_output(DType out) const;
  /// Whether it is of the step's family or cuBLASLt's, and can run some M.
  bool could_be_winner(AnyMatmul step, const Traits& traits) const;
  /// What stands in the way of any call that has the step's sizes and would use this winner.
  std::optional<Obstacle> obstacle_as_winner(AnyMatmul step, const Traits& traits) const;
  /// The kernels of every call that shares the step's key; none if one of them cannot exist.
  std::vector<Kernel> kernels_as_winner(AnyMatmul step, const Traits& traits) const;

  bool operator==(const Choice&) const = default;
  /// Prints the configuration's line.
  friend void append(std::string& text, const Choice& choice);

 private:
  Families config_;
};

}  // namespace fp8rt::gpu::matmul
