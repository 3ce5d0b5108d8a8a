// comgr is AMD's build of clang as a library. hiprtc is a thin layer that opens it by name.
#pragma once

#include <string>
#include <vector>

namespace fp8rt::jit {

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
