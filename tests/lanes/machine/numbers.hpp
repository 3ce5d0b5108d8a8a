// The number formats as the hardware has them. This shares no code with the kernels or the oracle.
#pragma once

#include <span>

#include "chip.hpp"
#include "interface.h"

namespace lanes {

/// What a matrix instruction reads each bit pattern as.
std::span<const float> values_of(Element element, const Chip& chip);

}  // namespace lanes
