// Applies two operands' scales to a sum. Their product can leave float32's range when the result
// does not: two scales of 1e-23 and a sum of 1e9, say. Kernels test their scales, and in that rare
// case move a power of two from each extreme one to the sum, which changes no other result's bits.
#pragma once

#include "common/convert.cuh"

namespace fp8rt {

/// The least and the most of some scales, leaving out 0, which pads them. It compares bits, so a
/// negative scale or a NaN counts as huge.
struct ScaleRange {
  u32 below_least = ~0U;
  u32 most = 0;

  FP8RT_DEVICE ScaleRange& add(float scale) {
    below_least = min(below_least, bits_of(scale) - 1);
    most = max(most, bits_of(scale));
    return *this;
  }

  /// Whether any lies outside [2^-64, 2^64).
  FP8RT_DEVICE bool is_extreme() const {
    return (below_least < bits_of(0x1p-64F) - 1) | (most >= bits_of(0x1p64F));
  }

  /// Whether the product of one of these and one of the others can be subnormal or infinite.
  FP8RT_DEVICE bool may_leave_range(ScaleRange others) const {
    const float largest =
        float_of(min(most, kInfinityBits)) * float_of(min(others.most, kInfinityBits));
    return (float_of(below_least) * float_of(others.below_least) < 0x1p-126F) |
           (largest > 0x1p127F);
  }
};

/// A scale as power * rest. A sum of FP8 products lies between 2^-34 and 2^63, so neither its
/// product with two powers nor the product of two rests leaves the range unless the result does.
struct FactoredScale {
  float power;
  float rest;

  FP8RT_DEVICE explicit FactoredScale(float scale) {
    const bool tiny = fabsf(scale) < 0x1p-64F;
    const bool huge = fabsf(scale) >= 0x1p64F;
    power = tiny ? 0x1p-63F : huge ? 0x1p64F : 1;
    rest = scale * (tiny ? 0x1p63F : huge ? 0x1p-64F : 1);
  }
};

/// sum * a * b + addend. Without `Careful`, neither scale is extreme.
template <bool Careful>
FP8RT_DEVICE float scaled_sum(float sum, float a, float b, float addend) {
  if constexpr (Careful) {
    const FactoredScale first(a);
    const FactoredScale second(b);
    return fmaf(sum * first.power * second.power, first.rest * second.rest, addend);
  } else {
    return fmaf(sum, a * b, addend);
  }
}

}  // namespace fp8rt
