#pragma once

#include <memory>
#include <string>

#include "core/settings.hpp"
#include "jit/compiler.hpp"
#include "jit/search.hpp"

namespace fp8rt::jit {

struct HiprtcTarget {
  std::string architecture;  ///< "gfx942"; "" to describe the compiler without compiling.
  /// Such as ":sramecc+:xnack-". Code that is compiled without one runs with either setting of it.
  std::string features;
  std::string runtime_folder;  ///< Where the HIP runtime in use lies; "" without one.
};

/// Where ROCm keeps its libraries when the loader does not know.
std::vector<std::string> rocm_folders();

Search search_for_hiprtc(std::string_view compiler_path);

/// Touches no file until it is first used.
std::unique_ptr<Compiler> make_hiprtc(HiprtcTarget target, const Settings& settings);

}  // namespace fp8rt::jit
