// One loaded copy of NVRTC or hiprtc, whose calls differ only in their names.
#pragma once

#include <string>
#include <vector>

#include "jit/compiler.hpp"
#include "jit/rtc_api.hpp"

namespace fp8rt::jit {

struct RtcLibrary : rtc::Api {
  std::string name;  ///< "NVRTC 13.0".
  std::string identity;
  /// They follow Compiler::options, and are no part of a cache key.
  std::vector<std::string> own_options;

  Compiled compile(const Program& program, std::vector<std::string> options) const;
  void check(rtc::Result result) const;
};

}  // namespace fp8rt::jit
