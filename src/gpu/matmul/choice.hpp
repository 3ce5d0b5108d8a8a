// A configuration of either matmul: Hopper's, or the one on mma.sync, MFMA and WMMA.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "gpu/kernel.hpp"
#include "gpu/matmul/config.hpp"
#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/obstacle.hpp"
#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu::matmul {

using Choice = std::variant<Config, MmaConfig>;

/// Prints the configuration's line.
void append(std::string& text, const Choice& choice);

/// A line is Hopper's on that GPU, unless it has the word `mma`. Invalid unless it is well formed.
Choice parse_choice(std::string_view line, const Traits& traits);

std::optional<Obstacle> obstacle(const Choice& choice, const Problem& problem,
                                 const Traits& traits);

Kernel kernel_for(const Choice& choice, const Problem& problem);

/// An empty sum is the portable kernel's, which has no configurations.
inline bool has_choices(const Matmul& step) { return step.k() > 0; }

struct Choices {
  /// Distinct. The first is the heuristic's, and the likeliest follow.
  std::vector<Choice> valid;
  std::vector<Obstacle> dropped;
};

/// A search space, of the kernel that the step runs on unless another is pinned.
Choices choices_for(const Matmul& step, const Traits& traits, Space space);

}  // namespace fp8rt::gpu::matmul
