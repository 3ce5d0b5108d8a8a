// The context that serves each of XLA's devices, and the calls that it is ready for.
#pragma once

#include <algorithm>
#include <map>
#include <shared_mutex>
#include <string>
#include <vector>

#include "call.hpp"

namespace fp8rt::ffi {

/// Never destroyed: XLA's threads and graphs may use its kernels until the process ends.
class Device {
 public:
  /// `name` is "cpu", "cuda:N" or "hip:N". A device that was lent no context gets one of its own.
  static Device& named(const std::string& name);

  /// Serves the context's device with it from now on. The caller never destroys it.
  static void lend(fp8rt_context* context);

  /// For the contexts that `named` makes.
  static void set_compiler_path(const std::string& path);

  explicit Device(fp8rt_context* context) : context_(context) {}

  /// Compiles and loads the call's kernels, the first time, and gives its need of workspace.
  uint64_t prepare(Description description);

  void execute(Description description, const Buffers& buffers, Buffer workspace, uint64_t stream);

 private:
  struct Less {
    using is_transparent = void;
    bool operator()(Description a, Description b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };

  fp8rt_context* context_;
  std::shared_mutex mutex_;
  std::map<std::vector<int64_t>, uint64_t, Less> workspace_bytes_;
};

}  // namespace fp8rt::ffi
