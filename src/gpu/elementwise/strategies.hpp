// Which strategies can quantize a tensor, and which is likely to be the quickest.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpu/elementwise/patches.hpp"
#include "gpu/elementwise/strategy.hpp"

namespace fp8rt::gpu::elementwise {

/// Whether the step writes an output with one scale, which may depend on x's own amax.
bool has_strategies(const Quantize& step);

/// Why the GPU cannot run the strategy, or "".
std::string obstacle(const Strategy& strategy, const Patches& patches, const Traits& traits);

Strategy heuristic_strategy(const Patches& patches, const Traits& traits);

/// Those that are worth timing, each a different launch. The heuristic's is first.
std::vector<Strategy> strategies_for(const Patches& patches, const Traits& traits, Space space);

/// For any strategy but `split`.
Crew crew_of(const Strategy& strategy);

/// For one launch that takes both, if that is quicker than one for each.
std::optional<Crew> crew_for_both(const Patches& first, const Patches& second,
                                  const Traits& traits);

}  // namespace fp8rt::gpu::elementwise
