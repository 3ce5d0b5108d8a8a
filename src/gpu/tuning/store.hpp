// A context's view of the stored winners. Thread-safe.
//
// It reads the folder once, at the first question. So no later call touches a file or finds a new
// kernel to compile, and its memory grows with the results stored and not with the shapes seen.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "gpu/elementwise/strategy.hpp"
#include "gpu/kernel_library.hpp"
#include "gpu/matmul/choice.hpp"
#include "gpu/tuning/key.hpp"
#include "jit/cache.hpp"

namespace fp8rt::gpu {

class TuningStore final : public Winners {
 public:
  TuningStore(jit::Cache& cache, KernelLibrary& kernels, const Traits& traits)
      : cache_(cache), kernels_(kernels), traits_(traits) {}

  std::optional<matmul::Choice> find(matmul::AnyMatmul step) override;

  /// The winners that a search must beat: this context's, and the one that is on disk by now.
  std::vector<matmul::Choice> stored(matmul::AnyMatmul step);

  /// Takes effect at once in this context, even if the folder cannot be written.
  void store(matmul::AnyMatmul step, const matmul::Choice& winner);

  // The same for quantizing.
  std::optional<elementwise::Strategy> find(const elementwise::Fragments& fragments) override;
  std::vector<elementwise::Strategy> stored(const elementwise::Fragments& fragments);
  void store(const elementwise::Fragments& fragments, const elementwise::Strategy& winner);

 private:
  struct Entry {
    matmul::Choice config;
    std::optional<bool> has_kernels;  ///< Found out at the first use.
  };

  void load();
  /// Spares a warm call the key and the lock where nothing was ever tuned.
  bool is_empty();
  std::optional<Entry> entry_of(const tuning::Key& key);
  jit::RecordKey record_key(const tuning::Key& key) const;
  jit::RecordKey record_key(const elementwise::Fragments& fragments) const;

  jit::Cache& cache_;
  KernelLibrary& kernels_;
  const Traits& traits_;
  std::once_flag loaded_;
  std::atomic<bool> known_empty_ = false;
  std::shared_mutex mutex_;
  std::unordered_map<tuning::Key, Entry, tuning::KeyHash> entries_;
  std::unordered_map<std::string, elementwise::Strategy> strategies_;
};

}  // namespace fp8rt::gpu
