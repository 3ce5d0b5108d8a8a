// A Quantize step as `cast_fragments` sees it, and that kernel's launch.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/strategy.hpp"
#include "gpu/sequence.hpp"

namespace fp8rt::gpu::elementwise {

class Fragments {
 public:
  /// The kernel takes a step with an output and one scale, or one that is rowwise.
  explicit Fragments(const Quantize& step, PartialSums* sums = nullptr);

  i64 count() const { return count_; }
  /// Whether the kernel can number them.
  bool are_countable() const { return count_ < i64{1} << 30; }
  /// Whether whole vectors can be stored at once. Other outputs come out right, but slowly.
  bool have_aligned_outputs() const;
  i64 bytes() const;  ///< Of x, with the room that its ragged fragments waste.
  DType input() const { return x_.dtype; }
  bool are_written_by_rows() const { return outs_[0].has_value(); }
  bool are_transposed() const { return outs_[1].has_value(); }
  /// Whether the scale is likely to be known. A stale scaler's is not, though replays may find it
  /// renewed.
  bool are_delayed() const {
    return scaler_.source == portable::ScaleSource::delayed &&
           (scaler_.stale == 0 || scaler_.replay_counter != 0);
  }
  /// Whether there is a transposed output, and each output has row scales yet to be found.
  bool are_rowwise() const { return are_rowwise_; }

  /// Whether most of x must be read again, whatever the SMs hold.
  bool are_many(const Traits& traits) const { return count_ > i64{4096} * traits.multiprocessors; }

  /// Whether one launch can take both.
  bool can_join(const Fragments& other) const;

  /// With a scale that needs no more than `scaler` gives.
  void cast(const portable::CastScaler& scaler, Sequence& sequence) const;
  /// Takes one tensor or two, by any strategy but `split`. Two divide its blocks by their counts.
  static void launch(std::span<const Fragments> tensors, const Strategy& strategy,
                     Sequence& sequence);
  /// Names all that a launch of so many tensors can choose.
  void prepare(int jobs, Sequence& sequence) const;

 private:
  void divide();
  bool are_aligned(const Traits& traits) const;
  portable::FragmentJob job(Sequence& sequence) const;
  Kernel kernel(bool aligned, int jobs) const;

  Matrix x_;                                      ///< Its rows run along its closer stride.
  std::array<std::optional<Quantized>, 2> outs_;  ///< The second is shaped like x's transpose.
  portable::CastScaler scaler_;
  DType format_;
  PartialSums* sums_;
  bool are_rowwise_ = false;
  portable::Strips strips_{};
  i64 count_ = 0;
};

/// The scratch for the amaxes of all rows and columns.
u64 line_amax_bytes(const Matrix& x);

}  // namespace fp8rt::gpu::elementwise
