#pragma once

#include <memory>
#include <string>
#include <vector>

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

struct Comgr {
  std::string path;
  std::vector<std::string> architectures;  ///< "gfx942" and so on.
};

/// The copy that was installed with this hiprtc, or "". It loads nothing.
std::string comgr_beside(const std::string& hiprtc);

/// Loads the copy that this hiprtc will then get. FP8RT_UNAVAILABLE, with the reason, if none
/// works.
Comgr load_comgr_of(const std::string& hiprtc);

/// It covers the shared LLVM, if comgr was built on one.
std::string comgr_fingerprint(const std::string& comgr);

}  // namespace fp8rt::jit
