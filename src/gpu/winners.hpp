// What lowering asks of the autotuner's stored results.
#pragma once

#include <bit>
#include <optional>

#include "gpu/matmul/problem.hpp"

namespace fp8rt::gpu {

namespace matmul {
class Choice;
}
namespace elementwise {
class Fragments;
struct Strategy;
}  // namespace elementwise

/// Sizes that share a winner. They are few, since the best tile depends on the wave count.
struct Range {
  i64 first = 0;
  i64 last = 0;

  /// `size` is positive.
  static Range of(i64 size) {
    constexpr u64 kRangesPerOctave = 8;
    i64 width = 8;
    if (size > 16) width = 16;
    if (size > 64) width = 32;
    if (size > 128) width = 128;
    if (size > 1024)
      width = static_cast<i64>(std::bit_floor(static_cast<u64>(size - 1)) / kRangesPerOctave);
    const i64 last = round_up(size, width);
    return {last - width + 1, last};
  }

  bool operator==(const Range&) const = default;
};

class Winners {
 public:
  /// The winner for the step's range of M, if its kernels can be had. The step's own M may still
  /// stand in its way.
  virtual std::optional<matmul::Choice> find(matmul::AnyMatmul step) = 0;
  /// Every strategy's kernels are among those that `prepare` compiles.
  virtual std::optional<elementwise::Strategy> find(const elementwise::Fragments& fragments) = 0;

 protected:
  ~Winners() = default;
};

}  // namespace fp8rt::gpu
