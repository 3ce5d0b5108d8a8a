#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

enum class Distribution : i32 {
  /// Of either sign, from 1/4 up to 4, with at most three bits of mantissa. Every dtype holds them
  /// exactly, also after a factor that is a small power of two. FP8 ignores the factor.
  signed_values,
  scales,  ///< From 1 up to 1.5. In e8m0, the two powers of two around the factor.
  poison,  ///< NaN.
};

// Their root mean squares.
constexpr float kTypicalSigned = 1.67F;
constexpr float kTypicalScale = 1.26F;

struct RandomParams {
  Address address;
  i64 count;
  DType dtype;  ///< FP8 takes only signed values.
  Distribution distribution;
  float factor;
  u32 seed;
};

}  // namespace fp8rt::portable
