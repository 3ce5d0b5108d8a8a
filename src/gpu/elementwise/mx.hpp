// MXFP8's blocks, which one kernel quantizes and measures. x is not empty.
#pragma once

#include "gpu/elementwise/cast.hpp"

namespace fp8rt::gpu::elementwise {

/// x is `flipped` if it is the transpose of the step's.
void cast_mx(const Matrix& x, bool flipped, std::span<const CastTarget> targets,
             Sequence& sequence);

void reduce_mx_blocks(const Matrix& x, const Matrix& amaxes, Block block, Sequence& sequence);

}  // namespace fp8rt::gpu::elementwise
