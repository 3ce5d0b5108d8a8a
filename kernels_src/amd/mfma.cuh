// The MFMA instructions of gfx90a, gfx942 and gfx950, whose fragments have a side of 16 or 32.
//
// Lane l brings two words of row l % Side of `a`, and two of that column of `b`. Its sums are of
// that column too.
#pragma once

#include "amd/vectors.cuh"

namespace fp8rt::amd {

constexpr int kFloat16Words = 2;

template <int Side>
using Accumulator = Vector<float, Side * Side / 64>;

template <int Side>
FP8RT_DEVICE u32 accumulator_row(u32 lane, int index) {
  return index / 4 * 8 + lane / Side * 4 + index % 4;
}

#define FP8RT_MFMA(Input, of_16, of_32)                                                           \
  if constexpr (Side == 16) {                                                                     \
    return __builtin_amdgcn_mfma_f32_##of_16(from_words<Input>(a), from_words<Input>(b), c, 0, 0, \
                                             0);                                                  \
  } else {                                                                                        \
    return __builtin_amdgcn_mfma_f32_##of_32(from_words<Input>(a), from_words<Input>(b), c, 0, 0, \
                                             0);                                                  \
  }

/// The codes are fnuz on gfx942, and OCP on gfx950.
template <int Side, DType A, DType B>
FP8RT_DEVICE Accumulator<Side> multiply_fp8(const u32* a, const u32* b, Accumulator<Side> c) {
  if constexpr (is_e5m2(A) && is_e5m2(B)) {
    FP8RT_MFMA(long, 16x16x32_bf8_bf8, 32x32x16_bf8_bf8)
  } else if constexpr (is_e5m2(A)) {
    FP8RT_MFMA(long, 16x16x32_bf8_fp8, 32x32x16_bf8_fp8)
  } else if constexpr (is_e5m2(B)) {
    FP8RT_MFMA(long, 16x16x32_fp8_bf8, 32x32x16_fp8_bf8)
  } else {
    FP8RT_MFMA(long, 16x16x32_fp8_fp8, 32x32x16_fp8_fp8)
  }
}

template <int Side>
FP8RT_DEVICE Accumulator<Side> multiply_float16(const u32* a, const u32* b, Accumulator<Side> c) {
  using Input = Vector<_Float16, 4>;
  FP8RT_MFMA(Input, 16x16x16f16, 32x32x8f16)
}

template <int Side>
FP8RT_DEVICE Accumulator<Side> multiply_bfloat16(const u32* a, const u32* b, Accumulator<Side> c) {
  using Input = Vector<short, 4>;
  FP8RT_MFMA(Input, 16x16x16bf16_1k, 32x32x8bf16_1k)
}

#undef FP8RT_MFMA

#if defined(__gfx950__) && __has_builtin(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4)
#define FP8RT_HAS_SCALED_MFMA

/// Sums 2048 / Side products, at twice the rate of `multiply_fp8`. With g = l / Side, lane l brings
/// the g-th 16 codes of each half of K, and in a low byte the e8m0 scale of the g-th 32 of all K.
template <int Side, DType A, DType B>
FP8RT_DEVICE Accumulator<Side> multiply_block_scaled(const u32* a, const u32* b, u32 of_a, u32 of_b,
                                                     Accumulator<Side> c) {
  using Input = Vector<int, 8>;
  constexpr int kFormatOfA = is_e5m2(A) ? 1 : 0;
  constexpr int kFormatOfB = is_e5m2(B) ? 1 : 0;
  if constexpr (Side == 16) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        from_words<Input>(a), from_words<Input>(b), c, kFormatOfA, kFormatOfB, 0, of_a, 0, of_b);
  } else {
    return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(
        from_words<Input>(a), from_words<Input>(b), c, kFormatOfA, kFormatOfB, 0, of_a, 0, of_b);
  }
}
#endif

}  // namespace fp8rt::amd
