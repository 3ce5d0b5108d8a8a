// What a family of matmul kernels provides. Each has a folder of its own, and choice.hpp lists
// them.
#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/matmul/problem.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu::matmul {

/// Why a configuration cannot work.
struct Obstacle {
  enum class Kind : u8 { k_block, transfer, shared_memory, registers, unsuited };

  Kind kind;
  const char* reason;
};

/// A search space.
template <class Config>
struct Candidates {
  /// Distinct. The first is the heuristic's choice, and the likeliest follow.
  std::vector<Config> valid;
  std::vector<Obstacle> dropped;
};

/// A family is the type of its configurations.
template <class Config>
concept Family =
    requires(const Config config, const Problem problem, const Traits traits, const Matmul step,
             const GroupedMatmul grouped, Sequence sequence, std::string text) {
      // Whether it is a default for such operands on this GPU. Others can still be pinned.
      { Config::supports(problem, traits) } -> std::same_as<bool>;
      // The heuristic's choice, in whose way nothing stands. The output is not FP8.
      { Config::choose(problem, traits) } -> std::same_as<Config>;
      // The kernels that it chooses among, for any M and any GPU of this architecture.
      { Config::shortlist(problem, traits) } -> std::same_as<std::vector<Config>>;
      { Config::candidates(problem, traits, Space{}) } -> std::same_as<Candidates<Config>>;
      { Config::kernel_families() } -> std::same_as<std::span<const KernelFamily* const>>;

      // A configuration's line. `parse` is Invalid, naming the word, unless it is well formed.
      { Config::owns(text, traits) } -> std::same_as<bool>;
      { Config::parse(text, traits) } -> std::same_as<Config>;
      append(text, config);

      // What stands in the way of the kernel itself, whatever the sizes, and of running this
      // problem.
      { config.kernel_obstacle(problem, traits) } -> std::same_as<std::optional<Obstacle>>;
      { config.obstacle(problem, traits) } -> std::same_as<std::optional<Obstacle>>;
      { config.kernel(problem) } -> std::same_as<Kernel>;
      // Both operands are readable in place, and nothing stands in the way.
      config.launch(step, sequence);
      // The same, where K is positive and the output needs no staging.
      config.launch(grouped, sequence);
    };

/// A family whose epilogue can quantize.
template <class Config>
concept WritesFp8 = requires(const Config config) {
  // It sums in the same order as `config`, and its tiles hold whole blocks of the output.
  { config.with_fp8_output() } -> std::same_as<Config>;
};

}  // namespace fp8rt::gpu::matmul
