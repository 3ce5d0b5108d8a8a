// The arithmetic of docs/numerics.md: conversions between dtypes, and from an amax to a multiplier.
#pragma once

#include "common/intrinsics.cuh"
#include "common/mx.h"
#include "common/types.h"

namespace fp8rt {

constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FFFFFFF;

/// The value of e8m0's or a real dtype's bits, of which a 16-bit type reads the low half.
template <DType Type>
FP8RT_DEVICE float widen(u32 bits) {
  static_assert(is_real(Type) || Type == DType::e8m0);
  if constexpr (Type == DType::e8m0) return float_of(e8m0_bits(bits));
  if constexpr (Type == DType::float16) return convert_from_float16(static_cast<u16>(bits));
  return float_of(Type == DType::bfloat16 ? bits << 16 : bits);
}

/// Rounds two values to a 16-bit dtype, to nearest even. Overflow gives infinity.
template <DType Type>
FP8RT_DEVICE u32 pack_pair(float low, float high) {
  static_assert(size_of(Type) == 2);
  return Type == DType::float16 ? convert_to_float16x2(low, high)
                                : convert_to_bfloat16x2(low, high);
}

FP8RT_DEVICE float load_real(Address address, DType dtype) {
  if (dtype == DType::float32) return global<float>(address);
  const u16 bits = global<u16>(address);
  return dtype == DType::float16 ? widen<DType::float16>(bits) : widen<DType::bfloat16>(bits);
}

FP8RT_DEVICE void store_real(Address address, DType dtype, float value) {
  if (dtype == DType::float32) {
    global<float>(address) = value;
  } else {
    global<u16>(address) =
        static_cast<u16>(dtype == DType::float16 ? pack_pair<DType::float16>(value, 0)
                                                 : pack_pair<DType::bfloat16>(value, 0));
  }
}

/// Leaves every finite value as it is, -0 too. `fmaxf` skips a NaN and encoding keeps one, so this
/// one instruction gives infinities all the treatment that the contract asks.
FP8RT_DEVICE float nan_if_infinite(float value) { return fmaf(value, 0.0F, value); }

/// |value|, or 0 for an infinity or NaN.
FP8RT_DEVICE float finite_magnitude(float value) {
  return fmaxf(fabsf(nan_if_infinite(value)), 0.0F);
}

/// A caller's amax counts as 0 if it is negative or not finite.
FP8RT_DEVICE float supplied_amax(float value) {
  return bits_of(value) < kInfinityBits ? value : 0.0F;
}

/// `ceiling` is the format's largest value times 2^-margin.
FP8RT_DEVICE float multiplier_for(float amax, float ceiling, bool power_of_two) {
  if (amax == 0) return 1;
  const float multiplier = fminf(fmaxf(ceiling / amax, 0x1p-126F), 0x1p126F);
  return power_of_two ? float_of(bits_of(multiplier) & kInfinityBits) : multiplier;
}

constexpr int mantissa_bits(DType format) {
  return format == DType::e4m3fn || format == DType::e4m3fnuz ? 3 : 2;
}

constexpr int exponent_bias(DType format) {
  return (mantissa_bits(format) == 3 ? 7 : 15) + (is_fnuz(format) ? 1 : 0);
}

/// What `convert_to_fp8x2` does to one value, for any format and any GPU.
template <DType Format>
FP8RT_DEVICE u32 round_in_software(float value) {
  constexpr int kDropped = 23 - mantissa_bits(Format);
  constexpr u32 kSmallestNormal = (128 - exponent_bias(Format)) << 23;
  const float magnitude = fminf(fabsf(value), largest_value(Format));
  // Adding a power of two whose last place is the code's last place makes the adder do the
  // rounding. The sum's low bits then count such places, the implicit one included.
  const u32 binade = max(bits_of(magnitude) & kInfinityBits, kSmallestNormal);
  const u32 anchor = binade + (kDropped << 23);
  const u32 places = bits_of(magnitude + float_of(anchor)) - anchor;
  const u32 code = ((binade - kSmallestNormal) >> kDropped) + places;
  const u32 sign = is_fnuz(Format) && code == 0 ? 0 : bits_of(value) >> 24 & 0x80;
  return value != value ? nan_code(Format) : code | sign;
}

/// The codes of two values that are already scaled: NaN stays NaN and all else saturates.
template <DType Format>
FP8RT_DEVICE u16 round_pair(float low, float high) {
  if constexpr (has_native_conversion(Format)) {
    return convert_to_fp8x2<Format>(low, high);
  } else {
    return static_cast<u16>(round_in_software<Format>(low) | round_in_software<Format>(high) << 8);
  }
}

/// NaN in place of a value that the multiplier would take past the format's largest.
template <DType Format>
FP8RT_DEVICE float nan_if_overflowing(float value, float multiplier) {
  return fabsf(value * multiplier) > largest_value(Format) ? float_of(kNanBits) : value;
}

/// The contract's codes for two values, with `low`'s in the low byte.
template <DType Format>
FP8RT_DEVICE u16 encode_pair(float low, float high, float multiplier, bool overflow_to_nan) {
  if (overflow_to_nan) {
    low = nan_if_overflowing<Format>(low, multiplier);
    high = nan_if_overflowing<Format>(high, multiplier);
  }
  return round_pair<Format>(nan_if_infinite(low) * multiplier, nan_if_infinite(high) * multiplier);
}

/// For activation.h.
struct DeviceMath {
  static FP8RT_DEVICE float exp2(float x) { return approximate_exp2(x); }
  static FP8RT_DEVICE float reciprocal(float x) { return approximate_reciprocal(x); }
  static FP8RT_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static FP8RT_DEVICE float abs(float x) { return fabsf(x); }
  static FP8RT_DEVICE float min(float a, float b) { return fminf(a, b); }
};

/// Gives the values of a format that is chosen at run time.
class Decoder {
 public:
  FP8RT_DEVICE explicit Decoder(DType format)
      : shift_(23 - mantissa_bits(format)),
        rebias_(float_of(static_cast<u32>(254 - exponent_bias(format)) << 23)),
        largest_(largest_value(format)),
        infinity_(format == DType::e5m2 ? 0x7C : kNoCode),
        unsigned_nan_(is_fnuz(format) ? 0x80 : kNoCode) {}

  FP8RT_DEVICE float operator()(u32 code) const {
    // With the fields lined up, a subnormal code is a subnormal float, so one product serves both.
    float magnitude = float_of((code & 0x7F) << shift_) * rebias_;
    if (magnitude > largest_ || code == unsigned_nan_) magnitude = float_of(kNanBits);
    if ((code & 0x7F) == infinity_) magnitude = float_of(kInfinityBits);
    return float_of(bits_of(magnitude) | (code & 0x80) << 24);
  }

 private:
  static constexpr u32 kNoCode = 0x100;

  int shift_;
  float rebias_;
  float largest_;
  u32 infinity_;
  u32 unsigned_nan_;
};

}  // namespace fp8rt
