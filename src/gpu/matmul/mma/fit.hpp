// Whether a configuration of the mma.sync, MFMA or WMMA matmul can run a problem.
#pragma once

#include <optional>

#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/obstacle.hpp"
#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu::matmul {

mma::Tile tile_of(const MmaConfig& config, const Problem& problem, const Traits& traits);

inline i64 tile_count(const MmaConfig& config, const Problem& problem) {
  return ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.cols);
}

/// What stands in the way of the kernel itself. Of the GPU, only its architecture matters.
std::optional<Obstacle> kernel_obstacle(const MmaConfig& config, const Problem& problem,
                                        const Traits& traits);
std::optional<Obstacle> obstacle(const MmaConfig& config, const Problem& problem,
                                 const Traits& traits);

/// Why `waves_per_eu` could not be met, or only by spilling. Such a kernel is right, and may be
/// pinned, but is not worth a search's time.
std::optional<Obstacle> occupancy_obstacle(const MmaConfig& config, const Problem& problem,
                                           const Traits& traits);

}  // namespace fp8rt::gpu::matmul
