// wgmma on 16-bit values whose left operand is in registers, and the exact widening of codes into
// those: sums[64, Cols] (+)= lhs[64, 16] @ rhs[Cols, 16]^T, in the dtype FP8RT_ACTIVATIONS.
//
// The sums lie as in wgmma.cuh. In lane l, word 2c + h of the lhs has two values of row 8h + l / 4
// of its warp's, at 8c + 2 (l % 4) along K.
#pragma once

#include "common/convert.cuh"
#include "sm90/wgmma.cuh"

namespace fp8rt::sm90 {

/// The two codes at `from`, as two values. Every code is both a float16 and a bfloat16, be it
/// subnormal, infinite or NaN.
template <DType Format, DType Type>
FP8RT_DEVICE u32 load_widened_pair(SharedAddress from) {
  u16 codes;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(codes) : "r"(from) : "memory");
  u32 pair;
  if constexpr (Format == DType::e4m3fn) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
  }
  if constexpr (Type == DType::float16) return pair;
  constexpr u32 kUpperHalves = 0x7632;
  return __byte_perm(bits_of(widen<DType::float16>(pair)),
                     bits_of(widen<DType::float16>(pair >> 16)), kUpperHalves);
}

/// Without `keep`, `run` overwrites the sums.
template <int Cols>
struct RegisterMma;

// clang-format off
#if FP8RT_ACTIVATIONS == 2
#define FP8RT_TYPE_NAMES ".f16.f16"
#else
#define FP8RT_TYPE_NAMES ".bf16.bf16"
#endif

// As in wgmma.cuh, the sums start at operand 3. `rest` names the three that follow them.
#define FP8RT_DEFINE_REGISTER_MMA(cols, rest)                                                    \
  template <>                                                                                    \
  struct RegisterMma<cols> {                                                                     \
    static FP8RT_DEVICE void run(float* sums, const u32* lhs, u64 rhs, int keep) {               \
      u32 first = lhs[0];                                                                        \
      asm volatile("{.reg .pred keep; setp.ne.b32 keep, %0, 0;\n"                                \
                   "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32" FP8RT_TYPE_NAMES          \
                   " {%3" FP8RT_SUMS_##cols(FP8RT_SUM_TEXT) "}, {%1, " rest "}, %2,"             \
                   " keep, 1, 1, 0;}"                                                            \
                   : "+r"(keep), "+r"(first), "+l"(rhs),                                         \
                     "+f"(sums[0]) FP8RT_SUMS_##cols(FP8RT_SUM_OPERAND)                          \
                   : "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]));                                     \
    }                                                                                            \
  };

FP8RT_DEFINE_REGISTER_MMA(16, "%11, %12, %13")
FP8RT_DEFINE_REGISTER_MMA(32, "%19, %20, %21")
FP8RT_DEFINE_REGISTER_MMA(64, "%35, %36, %37")
FP8RT_DEFINE_REGISTER_MMA(128, "%67, %68, %69")
FP8RT_DEFINE_REGISTER_MMA(256, "%131, %132, %133")
// clang-format on

}  // namespace fp8rt::sm90
