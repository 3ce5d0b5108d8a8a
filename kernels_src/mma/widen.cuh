// Turns codes into 16-bit values, exactly, for matrix instructions that lack their format.
//
// A word's four codes are all of one row. A dot product does not care about their order, as long as
// both operands have the same, nor about which of them is a NaN.
#pragma once

#include "common/convert.cuh"
#include "mma/options.cuh"

#ifndef __AMDGCN__
#include "sm80/ptx.cuh"
#endif

namespace fp8rt::mma {

#ifdef __AMDGCN__
FP8RT_DEVICE u32 shift_7_and_add(u32 value, u32 addend) { return (value << 7) + addend; }
FP8RT_DEVICE u32 odd_bytes(u32 word) { return word >> 8 & 0x00FF00FF; }
#else
using sm80::odd_bytes;

/// The masks keep the integer unit busy, so the shift goes to the multiplier. It is a variable
/// because ptxas turns a factor that it knows back into a shift.
__constant__ u32 two_to_the_7 = 0x80;
FP8RT_DEVICE u32 shift_7_and_add(u32 value, u32 addend) {
  return sm80::multiply_add(value, two_to_the_7, addend);
}
#endif

/// Whether the matrix instructions take subnormal inputs for zeros.
#ifdef __gfx90a__
constexpr bool kFlushesSubnormals = true;
#else
constexpr bool kFlushesSubnormals = false;
#endif

/// Codes take the dtype of a 16-bit lhs. Otherwise it is for the e5m2 formats, which span more than
/// float16's normal values do.
constexpr bool kWidensToBfloat16 =
    kWeightOnly ? kLhs == DType::bfloat16 : kFlushesSubnormals && (is_e5m2(kLhs) || is_e5m2(kRhs));

/// Whether an instruction widens the codes, which is quicker than shifting them.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
constexpr bool kConverts = !kWeightOnly && !is_fnuz(kRhs);
#else
constexpr bool kConverts = false;
#endif

/// By how much float16's exponent bias exceeds the format's.
constexpr int bias_gap(DType format) { return 15 - exponent_bias(format); }

/// A widened value times this is the code's value.
constexpr float widening_gain(DType format) {
  return is_fp8(format) && bias_gap(format) > 0 && !kFlushesSubnormals
             ? static_cast<float>(1 << bias_gap(format))
             : 1;
}

/// What a sum of products is to be multiplied by.
constexpr float kGain = kWidens && !kConverts ? widening_gain(kLhs) * widening_gain(kRhs) : 1.0F;

constexpr u32 in_both_halves(u32 half) { return half * 0x10001; }

constexpr u32 kTopExponentBits = in_both_halves(0x4000);

/// `codes` has one in the low byte of each half. Their exponents keep the bits that they have,
/// under a fifth that is 0, so subnormals stay subnormal.
template <DType Format>
FP8RT_DEVICE u32 widen_e4m3(u32 codes) {
  // The shift leaves the sign in the fifth bit. Adding 1 there carries it into its own place, and
  // leaves its inverse behind.
  const u32 fields = shift_7_and_add(codes, kTopExponentBits);
  // Only for e4m3fn's NaN, whose bits are all ones, does the next code differ in the fifth bit.
  const u32 next = is_fnuz(Format) ? fields : shift_7_and_add(codes, in_both_halves(0x4080));
  const u32 pair = fields ^ (next & kTopExponentBits);
  if constexpr (!kFlushesSubnormals) return pair;
  return fma_pair<DType::float16>(pair, in_both_halves((15 + bias_gap(Format)) << 10), 0);
}

/// `doubled` has a code in the high byte of each half, which float16 reads as twice its value or,
/// for the largest exponent, as not finite. So large values are halved in their bits, and small
/// ones, which may become subnormal, by a product.
FP8RT_DEVICE u32 widen_e5m2fnuz(u32 doubled) {
  const u32 if_large = (doubled & kTopExponentBits) >> 4;
  return fma_pair<DType::float16>(doubled - if_large, in_both_halves(0x3800) + if_large, 0);
}

FP8RT_DEVICE bool has_fnuz_nan(u32 word) {
  const u32 has_magnitude = (word & 0x7F7F7F7F) + 0x7F7F7F7F;
  return (word & ~has_magnitude & 0x80808080) != 0;
}

/// A code has so few bits that the upper half of its float32 is exact.
FP8RT_DEVICE u32 bfloat16_pair_of(u32 float16_pair) {
  const u32 low = bits_of(convert_from_float16(static_cast<u16>(float16_pair)));
  const u32 high = bits_of(convert_from_float16(static_cast<u16>(float16_pair >> 16)));
  return low >> 16 | (high & 0xFFFF0000);
}

/// Codes 0 and 2 of a word, or codes 1 and 3. With kConverts, 0 and 1, or 2 and 3.
template <DType Format>
FP8RT_DEVICE u32 widen_pair(u32 word, bool odd) {
#ifndef __AMDGCN__
  if constexpr (kConverts) return sm80::convert_codes<Format>(word, odd);
#endif
  u32 pair;
  if constexpr (is_e5m2(Format)) {
    pair = (odd ? word : word << 8) & 0xFF00FF00;
    if constexpr (is_fnuz(Format)) pair = widen_e5m2fnuz(pair);
  } else {
    pair = widen_e4m3<Format>(odd ? odd_bytes(word) : word & 0x00FF00FF);
  }
  if (is_fnuz(Format) && odd && has_fnuz_nan(word)) pair = in_both_halves(0x7E00);
  return kWidensToBfloat16 ? bfloat16_pair_of(pair) : pair;
}

}  // namespace fp8rt::mma
