// The configurations of the mma.sync, MFMA or WMMA matmul that the tuner searches.
#pragma once

#include <vector>

#include "core/backend.hpp"
#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/obstacle.hpp"
#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu::matmul {

/// The kernels that both spaces draw on, as configurations with the default band. Some cannot work.
std::vector<MmaConfig> every_mma_kernel(const Problem& problem, const Traits& traits);

struct MmaCandidates {
  /// Distinct. The first is the heuristic's choice, and the likeliest follow.
  std::vector<MmaConfig> valid;
  std::vector<Obstacle> dropped;
};

MmaCandidates mma_candidates(const Problem& problem, const Traits& traits, Space space);

}  // namespace fp8rt::gpu::matmul
