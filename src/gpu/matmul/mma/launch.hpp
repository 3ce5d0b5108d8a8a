// Launches the matmul on mma.sync, MFMA or WMMA in a given configuration.
#pragma once

#include "core/steps.hpp"
#include "gpu/matmul/mma/config.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu::matmul {

/// Both operands are readable in place, and nothing stands in the configuration's way.
void launch_mma(const Matmul& step, const MmaConfig& config, Sequence& sequence);

}  // namespace fp8rt::gpu::matmul
