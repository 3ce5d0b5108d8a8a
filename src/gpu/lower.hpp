// Turns each kind of step into launches.
#pragma once

#include <span>

#include "core/steps.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu {

void lower(const Quantize& step, Sequence& sequence);
void lower(const Dequantize& step, Sequence& sequence);
void lower(const Amax& step, Sequence& sequence);
void lower(const Copy& step, Sequence& sequence);
void lower(const ToFnuz& step, Sequence& sequence);
void lower(const SumRows& step, Sequence& sequence);
void lower(const ScaleColumns& step, Sequence& sequence);
void lower(const LiveScales& step, Sequence& sequence);
void lower(const Fill& step, Sequence& sequence);
void lower(const Update& step, Sequence& sequence);
void lower(const Gather& step, Sequence& sequence);
void lower(const Matmul& step, Sequence& sequence);
void lower(const NormForward& step, Sequence& sequence);
void lower(const NormBackward& step, Sequence& sequence);
void lower(const Activate& step, Sequence& sequence);
void lower(const QuantizeStack& step, Sequence& sequence);
void lower(const QuantizeGroups& step, Sequence& sequence);
void lower(const GroupedMatmul& step, Sequence& sequence);
void lower(const SumGroups& step, Sequence& sequence);
void lower(const ScaleGroups& step, Sequence& sequence);
void lower(const Route& step, Sequence& sequence);
void lower(const ActivateGroups& step, Sequence& sequence);
void lower(const Combine& step, Sequence& sequence);

/// Copies between stacks of one dtype.
void lower_stack_copy(const Matrix& x, const Matrix& out, Sequence& sequence);

/// Lowers two independent steps as one launch, or else does nothing and returns false.
bool lower_together(const Quantize& first, const Quantize& second, Sequence& sequence);
/// The same for a sum of the matrix that is quantized, which one read may serve.
bool lower_together(const Quantize& step, const SumRows& sum, Sequence& sequence);
/// The same for products that are made only to be quantized.
bool lower_together(const ScaleColumns& step, const Quantize& quantize, Sequence& sequence);

/// Whether the matmul kernel that would be chosen can write the step's fused output.
bool fuses(const Matmul& step, const Traits& traits);

/// Every family that `lower` can launch.
std::span<const KernelFamily* const> kernel_families();

}  // namespace fp8rt::gpu
