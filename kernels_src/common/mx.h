// The scales of MXFP8, for the host and the kernels alike. They are e8m0: a byte e is 2^(e - 127).
#pragma once

#include "common/types.h"

namespace fp8rt {

/// The elements that share a scale.
constexpr int kMxLength = 32;
constexpr u32 kE8m0One = 127;
constexpr u32 kE8m0Nan = 255;

/// The float32 bits of a scale. The smallest is a subnormal.
constexpr u32 e8m0_bits(u32 scale) {
  return (scale << 23) | (scale == 0 || scale == kE8m0Nan ? 1U << 22 : 0);
}

/// The smallest scale that brings an amax within a format's largest value. Both are float32 bits,
/// whose difference is the quotient's exponent, rounded up if any mantissa is left.
constexpr u32 e8m0_for(u32 amax, u32 largest) {
  const i32 scale = static_cast<i32>(amax + ((kE8m0One << 23) + (1U << 23) - 1 - largest)) >> 23;
  return scale < 0 ? 0 : static_cast<u32>(scale);
}

/// The float32 bits of what a block is multiplied by, for a scale from `e8m0_for`. As in torchao,
/// the smallest scale's is 1, so its block becomes zeros.
constexpr u32 e8m0_multiplier_bits(u32 scale) {
  return (scale == 0 ? kE8m0One : 2 * kE8m0One - scale) << 23;
}

/// Twice the scale. Past the largest it is NaN.
constexpr u8 e8m0_doubled(u8 scale) { return static_cast<u8>(scale + (scale != kE8m0Nan ? 1 : 0)); }

}  // namespace fp8rt
