// The two kinds of Quantize step. Each takes it in the orientation in which x is read.
#pragma once

#include <span>

#include "core/steps.hpp"
#include "gpu/elementwise/cast.hpp"

namespace fp8rt::gpu::elementwise {

/// With one scale. There may be no targets.
void quantize_tensor(const Quantize& step, std::span<CastTarget> targets, Sequence& sequence);

void quantize_blocks(const Quantize& step, std::span<CastTarget> targets, Sequence& sequence);

portable::CastScaler cast_scaler(portable::ScaleSource source, const ScalerView& scaler);

/// Whether some choice of kernel, for these rows or fewer, would need the amaxes beforehand.
bool may_need_amaxes(const Matrix& x, const CastTarget& target);

}  // namespace fp8rt::gpu::elementwise
