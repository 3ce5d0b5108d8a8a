// One way to multiply 16-bit activations by FP8 weights on Hopper. docs/tuning.md explains each
// field and its text.
#pragma once

#include <array>

#include "gpu/matmul/family.hpp"
#include "sm90/weight_only.h"

namespace fp8rt::gpu::matmul {

struct WeightOnlyConfig {
  static constexpr std::array kHeights{16, 32, 64, 128, 256};
  static constexpr int kMostPrefetch = 64;

  int rows = 0;  ///< It chooses the kernel, and the others are its arguments.
  int cols = 0;
  int split = 1;
  int stages = 2;
  int prefetch = 0;  ///< Steps along K that are fetched into L2 while the previous kernel ends.

  bool operator==(const WeightOnlyConfig&) const = default;
  sm90::weight_only::Tile tile(const Problem& problem) const;
  i64 tiles_across(const Problem& problem) const { return ceil_div(problem.n, cols); }

  // As family.hpp describes them. Batches and the fnuz formats are left to the mma family.
  static bool supports(const Problem& problem, const Traits& traits);
  static WeightOnlyConfig choose(const Problem& problem, const Traits& traits);
  static std::vector<WeightOnlyConfig> shortlist(const Problem& problem, const Traits& traits);
  static Candidates<WeightOnlyConfig> candidates(const Problem& problem, const Traits& traits,
                                                 Space space);
  static std::span<const KernelFamily* const> kernel_families();
  static bool owns(std::string_view line, const Traits& traits);
  static WeightOnlyConfig parse(std::string_view line, const Traits& traits);
  std::optional<Obstacle> kernel_obstacle(const Problem& problem, const Traits& traits) const;
  std::optional<Obstacle> obstacle(const Problem& problem, const Traits& traits) const;
  Kernel kernel(const Problem& problem) const;
  void launch(const Matmul& step, Sequence& sequence) const;
  void launch(const GroupedMatmul& step, Sequence& sequence) const;
};

/// Prints the configuration's line.
void append(std::string& text, const WeightOnlyConfig& config);

}  // namespace fp8rt::gpu::matmul
