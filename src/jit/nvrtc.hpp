#pragma once

#include <memory>

#include "core/settings.hpp"
#include "jit/compiler.hpp"
#include "jit/search.hpp"

namespace fp8rt::jit {

struct NvrtcTarget {
  int capability = 0;    ///< 90 for sm_90; 0 to describe the compiler without compiling.
  int driver_major = 0;  ///< The newest CUDA that the driver runs; 0 without a driver.
};

Search search_for_nvrtc(std::string_view compiler_path);

/// Touches no file until it is first used.
std::unique_ptr<Compiler> make_nvrtc(NvrtcTarget target, const Settings& settings);

}  // namespace fp8rt::jit
