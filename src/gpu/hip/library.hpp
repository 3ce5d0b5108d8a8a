// libamdhip64.
#pragma once

#include "gpu/hip/api.hpp"
#include "gpu/runtime/library.hpp"

namespace fp8rt::gpu::hip {

/// A thread's current device does for HIP what its current context does for CUDA.
inline Context context_of(int ordinal) { return reinterpret_cast<Context>(i64{ordinal}); }

class Library final : public runtime::Library {
 public:
  Library();

#define FP8RT_DECLARE(name, symbol, type) Pointer<type> name = nullptr;
  FP8RT_HIP_FUNCTIONS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

  std::string folder;  ///< Where it lies; "" if it did not load.

  std::string_view kind() const override { return "hip"; }
  Device describe_device(int ordinal) const override;
  std::optional<Context> enter(Context context) const override;
  void leave(Context previous) const noexcept override;
  void forget_failure() const noexcept override { take_last_error(); }
  Pointer<Result()> wait_for_graphs() const noexcept override;

  /// "gfx942:sramecc+:xnack-".
  std::string target_of(int ordinal) const;

 private:
  void start(const jit::SharedLibrary& file);
};

/// FP8RT_UNAVAILABLE after a fork.
const Library& library();

}  // namespace fp8rt::gpu::hip
