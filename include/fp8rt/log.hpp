#pragma once

#include <functional>
#include <string_view>

#include "../fp8rt.h"

namespace fp8rt::inline v1 {

enum class LogLevel : fp8rt_log_level {
  warning = FP8RT_LOG_WARNING,
  info = FP8RT_LOG_INFO,
  debug = FP8RT_LOG_DEBUG,
};

/// Called from any thread, one call at a time. It must not call fp8rt. An exception from it is
/// dropped, so that a full disk does not fail the matmul that had something to say.
using LogFunction = std::function<void(LogLevel level, std::string_view message)>;

namespace detail {

inline void forward_log(void* user, fp8rt_log_level level, const char* message) noexcept {
  try {
    (*static_cast<const LogFunction*>(user))(LogLevel{level}, message);
  } catch (...) {  // NOLINT(bugprone-empty-catch): see LogFunction.
  }
}

inline void log_release(void* user) noexcept { delete static_cast<LogFunction*>(user); }

}  // namespace detail
}  // namespace fp8rt::inline v1
