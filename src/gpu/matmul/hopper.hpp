// Launches Hopper's matmul in a given configuration.
#pragma once

#include "gpu/matmul/config.hpp"
#include "gpu/matmul/problem.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu::matmul {

/// Whether Hopper's kernel is the one for operands of this format, and for the step.
bool hopper_takes(DType format, const Traits& traits);
bool suits_hopper(const Matmul& step, const Traits& traits);

/// Whether TMA can read the operand where it lies. The other matmuls follow the same rule, so one
/// workspace serves them all.
bool is_readable_in_place(const Matrix& codes);

/// Both operands are readable in place, and nothing stands in the configuration's way.
void launch_hopper(const Matmul& step, const Config& config, Sequence& sequence);

}  // namespace fp8rt::gpu::matmul
