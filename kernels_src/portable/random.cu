// Fills consecutive elements with values that depend only on a seed and their index.
#include "common/convert.cuh"
#include "portable/random.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

/// SplitMix64's mixing function.
FP8RT_DEVICE u32 random_bits(u32 seed, i64 index) {
  u64 bits = (static_cast<u64>(index) + (u64{seed} << 48)) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return static_cast<u32>(bits >> 32);
}

FP8RT_DEVICE u32 signed_code(u32 bits, DType format) {
  const u32 exponent = exponent_bias(format) - 2 + (bits >> 8 & 3);
  const u32 mantissa = bits & ((1U << mantissa_bits(format)) - 1);
  return (bits & 0x80) | exponent << mantissa_bits(format) | mantissa;
}

FP8RT_DEVICE float real_value(u32 bits, Distribution distribution) {
  if (distribution == Distribution::scales) return 1 + static_cast<float>(bits >> 16) * 0x1p-17F;
  return Decoder(DType::e4m3fn)(signed_code(bits, DType::e4m3fn));
}

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_random(const RandomParams params) {
  follow_previous_kernel();
  const i64 step = i64{gridDim.x} * kThreads;
  for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < params.count; i += step) {
    const Address address = params.address + i * size_of(params.dtype);
    if (params.distribution == Distribution::poison) {
      store_real(address, params.dtype, float_of(kNanBits));
    } else if (is_fp8(params.dtype)) {
      global<u8>(address) = static_cast<u8>(signed_code(random_bits(params.seed, i), params.dtype));
    } else if (params.dtype == DType::e8m0) {
      global<u8>(address) =
          static_cast<u8>((bits_of(params.factor) >> 23) + (random_bits(params.seed, i) & 1));
    } else {
      store_real(address, params.dtype,
                 real_value(random_bits(params.seed, i), params.distribution) * params.factor);
    }
  }
}

}  // namespace fp8rt::portable
