// AMD's names for its GPUs, such as "gfx942:sramecc+:xnack-".
#pragma once

#include <string>
#include <string_view>

#include "gpu/traits.hpp"
#include "jit/hiprtc.hpp"

namespace fp8rt::gpu::hip {

/// The architecture, which chooses kernels, and the features, which only the compiler hears of.
jit::HiprtcTarget split_target(std::string_view target);

/// FP8RT_UNAVAILABLE if there is no matmul for the target.
void check_supported(std::string_view target);

/// A common GPU of that target, for an offline context. Invalid if there is none.
Traits typical_traits(std::string_view target);

}  // namespace fp8rt::gpu::hip
