// The WMMA instructions of gfx12, in waves of 32. Their fragments have a side of 16.
//
// Lane l brings eight values of row l % 16 of `a`, and eight of that column of `b`. Its sums are of
// that column too.
#pragma once

#include "amd/vectors.cuh"

namespace fp8rt::amd {

constexpr int kFloat16Words = 4;

template <int Side>
using Accumulator = Vector<float, Side * Side / 32>;

template <int Side>
FP8RT_DEVICE u32 accumulator_row(u32 lane, int index) {
  return lane / Side * 8 + index;
}

#define FP8RT_WMMA(Input, types)                                               \
  __builtin_amdgcn_wmma_f32_16x16x16_##types##_w32_gfx12(from_words<Input>(a), \
                                                         from_words<Input>(b), c)

template <int Side, DType A, DType B>
FP8RT_DEVICE Accumulator<Side> multiply_fp8(const u32* a, const u32* b, Accumulator<Side> c) {
  using Input = Vector<int, 2>;
  if constexpr (is_e5m2(A) && is_e5m2(B)) {
    return FP8RT_WMMA(Input, bf8_bf8);
  } else if constexpr (is_e5m2(A)) {
    return FP8RT_WMMA(Input, bf8_fp8);
  } else if constexpr (is_e5m2(B)) {
    return FP8RT_WMMA(Input, fp8_bf8);
  } else {
    return FP8RT_WMMA(Input, fp8_fp8);
  }
}

template <int Side>
FP8RT_DEVICE Accumulator<Side> multiply_float16(const u32* a, const u32* b, Accumulator<Side> c) {
  using Input = Vector<_Float16, 8>;
  return FP8RT_WMMA(Input, f16);
}

template <int Side>
FP8RT_DEVICE Accumulator<Side> multiply_bfloat16(const u32* a, const u32* b, Accumulator<Side> c) {
  using Input = Vector<short, 8>;
  return FP8RT_WMMA(Input, bf16);
}

#undef FP8RT_WMMA

}  // namespace fp8rt::amd
