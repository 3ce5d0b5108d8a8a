// libcuda.
#pragma once

#include "gpu/cuda/api.hpp"
#include "gpu/runtime/library.hpp"

namespace fp8rt::gpu::cuda {

class Library final : public runtime::Library {
 public:
  Library();

#define FP8RT_DECLARE(name, symbol, need, type) Pointer<type> name = nullptr;
  FP8RT_CUDA_FUNCTIONS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

  int cuda_version = 0;  ///< 12040 for 12.4.

  std::string_view kind() const override { return "cuda"; }
  /// The reach of clusters is a cautious estimate, since only a context can tell it.
  Device describe_device(int ordinal) const override;
  std::optional<Context> enter(Context context) const override;
  void leave(Context previous) const noexcept override;

 protected:
  bool is_fatal(Result result) const override;

 private:
  /// Gives a required symbol that is missing, or null.
  const char* bind_all(const jit::SharedLibrary& file);
  void start(const jit::SharedLibrary& file);
};

/// FP8RT_UNAVAILABLE after a fork.
const Library& library();

}  // namespace fp8rt::gpu::cuda
