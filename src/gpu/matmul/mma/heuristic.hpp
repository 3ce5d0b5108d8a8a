// Picks a configuration of the mma.sync, MFMA or WMMA matmul at once, without timing anything.
#pragma once

#include <vector>

#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu::matmul {

/// The few kernels that the heuristic chooses among. They depend on neither M nor N, and on no more
/// of the GPU than its architecture.
std::vector<MmaConfig> mma_shortlist(const Problem& problem, const Traits& traits);

/// In no unit: it only ranks the configurations of one problem.
double estimated_cost(const MmaConfig& config, const Problem& problem, const Traits& traits);

/// Nothing stands in its way.
MmaConfig mma_choice(const Problem& problem, const Traits& traits);

}  // namespace fp8rt::gpu::matmul
