// The context that serves each of XLA's devices, and the calls that it is ready for.
#pragma once

#include <map>
#include <shared_mutex>
#include <string>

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

  struct Prepared {
    Call call;
    uint64_t workspace_bytes;
  };

  /// Parses the description, and compiles and loads the call's kernels, the first time.
  const Prepared& prepare(std::string_view description);

  void execute(std::string_view description, const Buffers& buffers, Buffer workspace,
               uint64_t stream);

 private:
  fp8rt_context* context_;
  std::shared_mutex mutex_;
  std::map<std::string, Prepared, std::less<>> prepared_;
};

}  // namespace fp8rt::ffi
