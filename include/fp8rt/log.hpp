#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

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

/// The owners of a context and of all its children share its callback.
using SharedLog = std::shared_ptr<const LogFunction>;

/// What C is given. Children made in C may outlive every owner, and C never says when it has logged
/// for the last time, so this has to stay valid after the callback is gone.
using WeakLog = std::weak_ptr<const LogFunction>;

template <class T>
T& keep_forever(T value) {
  struct Node {
    T value;
    Node* older;
  };
  static std::atomic<Node*> newest;  // Leak checkers accept what a global can reach.
  auto* node = new Node{std::move(value), nullptr};
  node->older = newest.exchange(node);
  return node->value;
}

inline void forward_log(void* user, fp8rt_log_level level, const char* message) noexcept {
  try {
    if (const SharedLog log = static_cast<WeakLog*>(user)->lock()) (*log)(LogLevel{level}, message);
  } catch (...) {  // NOLINT(bugprone-empty-catch): see LogFunction.
  }
}

}  // namespace detail
}  // namespace fp8rt::inline v1
