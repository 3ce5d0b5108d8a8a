// Amaxes, multipliers and scales, as the element-wise steps share them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <span>

#include "cpu/layout.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/tiling.hpp"

namespace fp8rt::cpu {

/// An amax from the caller, which counts as 0 if it is negative or not finite.
inline float supplied(float amax) { return std::isfinite(amax) && amax > 0 ? amax : 0; }

inline float multiplier_for(float amax, float ceiling, bool power_of_two) {
  if (amax == 0) return 1;
  const float multiplier = std::clamp(ceiling / amax, 0x1p-126F, 0x1p126F);
  constexpr u32 kExponentBits = 0x7F800000;
  return power_of_two ? std::bit_cast<float>(std::bit_cast<u32>(multiplier) & kExponentBits)
                      : multiplier;
}

/// An atomic maximum.
inline void raise_to(float& amax, float value) {
  const std::atomic_ref<float> shared(amax);
  float seen = shared.load(std::memory_order_relaxed);
  while (seen < value && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

/// Whether a row of scales has more than one, which calls for square tiles.
inline bool changes_along_rows(Block block) { return block.across != Block::kWhole; }

/// A tile's scales or multipliers as kernels take them: one in all, or one for each row or column.
class TileFactors {
 public:
  TileFactors(const Tile& tile, const Matrix& factors, Block block)
      : factors_(tile.of_scales(factors, block)) {
    if (factors_.cols <= 1) return;
    for (i64 col = 0; col < factors_.cols; ++col) gathered_[col] = value_at(factors_, 0, col);
  }
  TileFactors(const TileFactors&) = delete;
  TileFactors& operator=(const TileFactors&) = delete;

  Factors of_row(i64 row) const {
    if (factors_.cols > 1) return {.each = gathered_.data()};
    return {.all = value_at(factors_, factors_.rows > 1 ? row : 0, 0)};
  }

 private:
  Matrix factors_;
  std::array<float, Tiling::kSide> gathered_;
};

/// The longest strip of real numbers: a row of up to this many is quantized from the cache.
constexpr i64 kInputStripCols = 1 << 15;

/// The rows of one tile of a real matrix, as consecutive elements. A tile whose rows are not
/// contiguous is at most square.
class TileRows {
 public:
  TileRows(const Tile& tile, const Matrix& x) : x_(tile.of(x)) {}

  /// Valid until the next call.
  const void* operator[](i64 row) {
    if (x_.has_contiguous_rows()) return pointer<void>(x_.at(row, 0));
    return pointer<void>(with_contiguous_rows(x_.row_range(row, 1), gathered_.data()).address);
  }

 private:
  Matrix x_;
  std::array<float, Tiling::kSide> gathered_;
};

/// A float32 for each block of a matrix.
struct BlockValues {
  Matrix values;
  Block block;
};

/// Replaces each value with `change(value)`.
template <class Change>
void change_each(const Matrix& values, const Change& change) {
  for (i64 row = 0; row < values.rows; ++row) {
    for (i64 col = 0; col < values.cols; ++col) {
      float& value = float_at(values, row, col);
      value = change(value);
    }
  }
}

void fill(const Matrix& values, float value);

/// Shows a scaler the 1x1 `amax` of a tensor, as one quantizing. The result quantizes any parts of
/// that tensor, given the same amax, without counting as more.
ScalerView record_once(const Machine& machine, const ScalerView& scaler, const Matrix& amax);

/// Raises the amaxes of every block that the tile touches, reading x once. Other threads may be
/// raising the same ones.
void measure_tile(const Kernels& kernels, const Matrix& x, const Tile& tile,
                  std::span<const BlockValues> amaxes);

}  // namespace fp8rt::cpu
