#pragma once

#include <mutex>
#include <new>

#include "core/text.hpp"
#include "fp8rt.h"

namespace fp8rt {

/// Hands messages to the caller's callback, one at a time.
class Log {
 public:
  Log() = default;
  Log(fp8rt_log_fn callback, void* user, fp8rt_log_level level)
      : callback_(callback), user_(user), level_(level) {}
  ~Log() {
    if (release_ != nullptr) release_(user_);
  }

  void release_with(fp8rt_release_fn release) { release_ = release; }

  bool wants(fp8rt_log_level level) const { return callback_ != nullptr && level <= level_; }

  template <class... Pieces>
  void write(fp8rt_log_level level, const Pieces&... pieces) const {
    if (!wants(level)) return;
    std::string message;
    try {
      message = concat(pieces...);
    } catch (const std::bad_alloc&) {
      return;  // The work that it tells of may be done, and must not seem to have failed.
    }
    const std::scoped_lock lock(mutex_);
    callback_(user_, level, message.c_str());
  }

 private:
  fp8rt_log_fn callback_ = nullptr;
  fp8rt_release_fn release_ = nullptr;
  void* user_ = nullptr;
  fp8rt_log_level level_ = FP8RT_LOG_WARNING;
  mutable std::mutex mutex_;
};

}  // namespace fp8rt
