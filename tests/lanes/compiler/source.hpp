// The few edits that a kernel's text gets on its way to the host's compiler.
#pragma once

#include <string>

namespace lanes {

/// Says what no macro can: where each kernel starts, and that `extern __shared__` arrays are one.
std::string adapt(std::string text);

/// With FP8RT_LANES_MUTATION='file|old|new', replaces the first `old` in that file of kernels_src.
/// It becomes an #error if there is none.
std::string mutate(const std::string& path, std::string text);

}  // namespace lanes
