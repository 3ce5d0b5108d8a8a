// A Quantize step with one scale, as `cast_patches` sees it.
#pragma once

#include <array>
#include <optional>

#include "core/steps.hpp"
#include "gpu/sequence.hpp"
#include "portable/patches.h"

namespace fp8rt::gpu::elementwise {

/// How a launch shares out the patches.
struct Crew {
  portable::Venue venue = portable::Venue::none;
  i64 blocks = 1;  ///< No more are launched than there is work for.
  int threads = portable::kPatchThreads;
  bool keeps = false;  ///< Patches wait for a dynamic amax in shared memory, as far as it goes.
};

class Patches {
 public:
  /// The step has an output.
  explicit Patches(const Quantize& step);

  i64 count() const { return count_; }
  /// Whether the kernel can number them.
  bool are_countable() const { return count_ < i64{1} << 30; }
  /// Whether whole runs can be stored at once. Other outputs come out right, but slowly.
  bool have_aligned_outputs() const;
  bool are_written_by_rows() const { return by_rows_.has_value(); }
  i64 bytes() const;  ///< Of x, with the room that its ragged patches waste.
  DType input() const { return x_.dtype; }
  bool are_delayed() const { return is_delayed_; }
  bool are_transposed() const { return by_columns_.has_value(); }

  /// Whether one launch can take both.
  bool can_join(const Patches& other) const;

  void launch(const portable::CastScaler& scaler, const Crew& crew, Sequence& sequence) const;
  /// Divides the crew, of two blocks or more, by their counts.
  void launch_with(const Patches& other, const std::array<portable::CastScaler, 2>& scalers,
                   const Crew& crew, Sequence& sequence) const;
  /// Names all that `launch` can choose for one job, or `launch_with` for two.
  void prepare(int jobs, Sequence& sequence) const;

 private:
  void divide();
  bool are_whole() const;
  portable::PatchJob job(const portable::CastScaler& scaler, i64 blocks, int threads) const;
  void launch_jobs(portable::CastPatchesParams params, bool whole, const Crew& crew,
                   Sequence& sequence) const;

  Matrix x_;  ///< Its rows run along its closer stride.
  std::optional<Quantized> by_rows_;
  std::optional<Quantized> by_columns_;  ///< Shaped like x's transpose.
  DType format_;
  bool is_delayed_;
  portable::Strips strips_{};
  i64 count_ = 0;
};

}  // namespace fp8rt::gpu::elementwise
