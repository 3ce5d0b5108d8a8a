// The matmul without tensor cores, in every format, on operands of any layout. It is the tuner's
// reference, and takes K = 0.
#pragma once

#include "core/steps.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu {

extern const KernelFamily kPortableMatmul;

/// One launch and no scratch. The step has no fused output.
void lower_portable(const Matmul& step, Sequence& sequence);

/// Follows a library's matmul under tensor scales, and computes the result again if they are so
/// extreme that the library may have left float32's range. The output is not its own residual.
void lower_repair(const Matmul& step, Sequence& sequence);

}  // namespace fp8rt::gpu
