// A context's kernels: builds each once, keeps it loaded, and launches it. Thread-safe.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/error.hpp"
#include "gpu/driver.hpp"
#include "gpu/sequence.hpp"
#include "jit/builder.hpp"

namespace fp8rt::gpu {

/// The driver would not start a cooperative launch. Those before it are queued.
class RefusedGrid : public Error {
 public:
  using Error::Error;
};

class KernelLibrary {
 public:
  /// Hears, on the calling thread, that `kernels[index]` is ready or why it is not. Returns true to
  /// cancel: compiles under way finish, unreported, and no more start.
  using Progress = std::function<bool(size_t index, const std::exception_ptr& failure)>;

  /// Without a driver, kernels are only compiled into the cache.
  KernelLibrary(jit::Builder& builder, Driver* driver) : builder_(builder), driver_(driver) {}

  /// Compiles and loads in parallel. One kernel's failure does not stop the others.
  void prepare(std::span<const Kernel> kernels, const Progress& progress);
  /// The same, but it stops at the first failure and throws it.
  void prepare(std::span<const Kernel> kernels);

  /// Compiles and loads it if need be.
  Function get(const Kernel& kernel);
  /// False for a kernel that is not cached on a machine without a compiler.
  bool can_get(const Kernel& kernel);

  /// Has every kernel ready before it launches any. Fills in the launches' counters.
  void launch(Sequence& sequence, Stream stream);

 private:
  struct Slot {
    std::mutex building;
    std::atomic<bool> ready = false;
    Function function = nullptr;
  };

  Slot& slot_of(const Kernel& kernel);

  jit::Builder& builder_;
  Driver* driver_;
  std::shared_mutex mutex_;  ///< Guards the map alone, so it is never held for long.
  std::unordered_map<Kernel, Slot, KernelHash> slots_;
};

}  // namespace fp8rt::gpu
