// What a configuration must be able to do to be a stored winner.
//
// A fused FP8 output has the bits of the float32 call, quantized, so the two share one winner. It
// must therefore serve both calls or neither.
#pragma once

#include <optional>
#include <vector>

#include "gpu/kernel.hpp"
#include "gpu/matmul/choice.hpp"

namespace fp8rt::gpu::tuning {

/// The step's problem, in float32 if its output is fused.
matmul::Problem unfused_problem(const Matmul& step);

/// Whether it is for the kernel that the step runs on, and can run some M. Only a file that this
/// release did not write holds another.
bool could_serve(const matmul::Choice& winner, const Matmul& step, const Traits& traits);

/// What stands in the way of any call that has the step's sizes and would use `winner`.
std::optional<matmul::Obstacle> winner_obstacle(const matmul::Choice& winner, const Matmul& step,
                                                const Traits& traits);

/// The kernels of every call that shares the step's key; none if one of them cannot exist.
std::vector<Kernel> winner_kernels(const matmul::Choice& winner, const Matmul& step);

}  // namespace fp8rt::gpu::tuning
