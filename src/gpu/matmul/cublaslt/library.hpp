// cuBLASLt for one context. It is found and opened at its first use, and need not be there.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "gpu/driver.hpp"
#include "gpu/matmul/cublaslt/api.hpp"

namespace fp8rt::gpu::matmul::cublaslt {

/// Of every address and pitch in bytes, and of N and K in elements.
constexpr i64 kAlignment = 16;
/// What NVIDIA recommends from Hopper on. Most algorithms take none of it.
constexpr u64 kMostWorkspaceBytes = u64{32} << 20;
/// How many of its heuristic's suggestions a configuration can name.
constexpr int kMostSuggestions = 8;

/// One call of cublasLtMatmul, in the part of it that is the same from Ada to Blackwell:
///
///     out = a_scale * b_scale * a @ b.T + bias + beta * addend
///
/// Every matrix has contiguous rows. An address of 0 leaves its term out.
struct Gemm {
  Matrix a;
  Matrix b;
  Matrix out;
  Matrix addend;  ///< Of out's dtype and shape.
  float beta = 1;
  Address a_scale = 0;  ///< One float32, with b_scale or not at all.
  Address b_scale = 0;
  Address bias = 0;  ///< A row of out's dtype.
  bool fast_accum = false;
  int multiprocessors = 0;  ///< To aim for. 0 is all.

  bool operator==(const Gemm&) const = default;
};

/// Thread-safe.
class Library : public Pinned {
 public:
  Library(Driver& driver, const Settings& settings)
      : driver_(driver), log_(settings.log), compiler_path_(settings.compiler_path) {}

  /// Opens it. Throws only for a reason that may pass, such as a lack of memory.
  bool is_usable();

  // Once it is usable.

  /// Whether its kernels for Blackwell may read scalars before the previous kernel has ended.
  bool reads_scalars_early() const;
  /// The heuristic's suggestion of this rank, or its last. Addresses do not matter, and pitches do
  /// not change the order of summing.
  std::optional<Suggestion> suggestion(const Gemm& gemm, int rank) const;
  std::unique_ptr<const LibraryCall> prepare(const Gemm& gemm, const Suggestion& suggestion,
                                             Address workspace) const;

 private:
  void open(const std::string& name);
  std::optional<Suggestion> ask_heuristic(const Gemm& gemm, int rank, int reductions) const;
  std::optional<Suggestion> sound_suggestion(const Gemm& gemm, int rank) const;
  std::optional<Suggestion> find_suggestion(const Gemm& gemm, int rank) const;

  Driver& driver_;
  std::shared_ptr<const Log> log_;
  std::string compiler_path_;
  std::mutex opening_;
  std::atomic<bool> has_searched_ = false;
  Api api_;
  Handle handle_ = nullptr;
};

/// FP8RT_CUBLASLT is "none". Even an offline context then does without it.
bool is_switched_off();

/// For people: the file that a context would try first, or how to get one. It loads nothing.
std::string describe(const Settings& settings);

}  // namespace fp8rt::gpu::matmul::cublaslt
