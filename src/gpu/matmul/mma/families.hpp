// The kernels on mma.sync, MFMA and WMMA, and which of them a configuration runs.
#pragma once

#include "gpu/kernel.hpp"
#include "gpu/matmul/mma/config.hpp"
#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu::matmul {

extern const KernelFamily kMmaSyncMatmul;
extern const KernelFamily kAmdMatmul;

Kernel kernel_for(const MmaConfig& config, const Problem& problem);

}  // namespace fp8rt::gpu::matmul
