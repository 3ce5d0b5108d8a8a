// One way to run a matmul on Hopper. docs/tuning.md explains each field and its text.
#pragma once

#include "gpu/matmul/family.hpp"
#include "sm90/tile.h"

namespace fp8rt::gpu::matmul {

struct HopperConfig {
  // These choose the kernel.
  int rows = 0;
  int cols = 0;
  int k = 128;
  sm90::Schedule schedule = sm90::Schedule::cooperative;
  bool swap = false;  ///< The tile's rows run across the output, so few tokens can be its columns.

  // These are its arguments.
  int stages = 0;  ///< 0 for as many as fit.
  int cluster_down = 1;
  int cluster_across = 1;
  int band = 8;  ///< Rows of clusters that are walked together.
  int split = 1;
  int prefetch = 4;  ///< Steps along K that are fetched into L2 while the previous kernel ends.

  bool operator==(const HopperConfig&) const = default;
  bool is_split() const { return schedule == sm90::Schedule::split; }
  bool is_persistent() const { return !is_split() && split == 1; }
  int cluster() const { return cluster_down * cluster_across * split; }

  // As family.hpp describes them.
  static bool supports(const Problem& problem, const Traits& traits);
  static HopperConfig choose(const Problem& problem, const Traits& traits);
  static std::vector<HopperConfig> shortlist(const Problem& problem, const Traits& traits);
  static Candidates<HopperConfig> candidates(const Problem& problem, const Traits& traits,
                                             Space space);
  static std::span<const KernelFamily* const> kernel_families();
  static bool owns(std::string_view line, const Traits& traits);
  static HopperConfig parse(std::string_view line, const Traits& traits);
  std::optional<Obstacle> kernel_obstacle(const Problem& problem, const Traits& traits) const;
  std::optional<Obstacle> obstacle(const Problem& problem, const Traits& traits) const;
  Kernel kernel(const Problem& problem) const;
  void launch(const Matmul& step, Sequence& sequence) const;
  void launch(const GroupedMatmul& step, Sequence& sequence) const;
  HopperConfig with_fp8_output() const;
};

/// Prints the configuration's line.
void append(std::string& text, const HopperConfig& config);

}  // namespace fp8rt::gpu::matmul
