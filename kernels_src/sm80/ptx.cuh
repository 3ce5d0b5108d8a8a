// The PTX instructions of the mma.sync matmul, one wrapper each.
#pragma once

#include "common/intrinsics.cuh"

namespace fp8rt::sm80 {

FP8RT_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

FP8RT_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

/// Bytes 1 and 3, each widened to 16 bits.
FP8RT_DEVICE u32 odd_bytes(u32 word) { return __byte_perm(word, 0, 0x4341); }

/// Two codes of a word as float16 values: the low two, or the `high`. From sm_89 on.
template <DType Format>
FP8RT_DEVICE u32 convert_codes(u32 word, bool high) {
  static_assert(!is_fnuz(Format));
  if constexpr (is_e5m2(Format)) return __byte_perm(word, 0, high ? 0x3424 : 0x1404);
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(high ? word >> 16 : word)));
  return pair;
}

/// Leaves `words` as they are unless `wanted`. L2 fetches the whole line, for the next step.
FP8RT_DEVICE void load_chunk(u32 (&words)[4], Address from, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(u32{wanted})
      : "memory");
}

// These copy in the background, if `wanted`. Around an `if`, the compiler would compute each
// address anew in a branch of its own.

FP8RT_DEVICE void copy_word(void* to, Address from, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               :
               : "r"(shared_address(to)), "l"(from), "r"(u32{wanted})
               : "memory");
}

FP8RT_DEVICE void copy_chunk(void* to, Address from, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
               :
               : "r"(shared_address(to)), "l"(from), "r"(u32{wanted})
               : "memory");
}

/// Reads only the first `bytes` of the 16, and writes zeros for the rest.
FP8RT_DEVICE void copy_part_of_chunk(void* to, Address from, int bytes, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(u32{wanted})
      : "memory");
}

FP8RT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
FP8RT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Lanes 8i to 8i + 7 point at the 16-byte rows of matrix i. Lane l gets word l % 4 of each
/// matrix's row l / 4.
FP8RT_DEVICE void load_four_matrices(u32 (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Each adds a 16x8 product to four sums. With g = lane / 4, a lane's words of `a` are of rows g,
// g + 8, g and g + 8, and both of `b` are of column g. The first two of `a` meet the first of `b`.
// The sums are of rows g, g, g + 8 and g + 8, in columns 2 * (lane % 4) and the next.

#define FP8RT_MMA_SYNC(shape, types)                                         \
  asm("mma.sync.aligned." shape ".row.col.f32." types                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

FP8RT_DEVICE void mma_float16(const u32* a, const u32* b, float* sums) {
  FP8RT_MMA_SYNC("m16n8k16", "f16.f16");
}

FP8RT_DEVICE void mma_bfloat16(const u32* a, const u32* b, float* sums) {
  FP8RT_MMA_SYNC("m16n8k16", "bf16.bf16");
}

#define FP8RT_WITH_FORMATS(INSTRUCTION)                     \
  static_assert(!is_fnuz(A) && !is_fnuz(B));                \
  if constexpr (A == DType::e4m3fn && B == DType::e4m3fn) { \
    INSTRUCTION("m16n8k32", "e4m3.e4m3");                   \
  } else if constexpr (A == DType::e4m3fn) {                \
    INSTRUCTION("m16n8k32", "e4m3.e5m2");                   \
  } else if constexpr (B == DType::e4m3fn) {                \
    INSTRUCTION("m16n8k32", "e5m2.e4m3");                   \
  } else {                                                  \
    INSTRUCTION("m16n8k32", "e5m2.e5m2");                   \
  }

/// From sm_89 on.
template <DType A, DType B>
FP8RT_DEVICE void mma_fp8(const u32* a, const u32* b, float* sums) {
  FP8RT_WITH_FORMATS(FP8RT_MMA_SYNC)
}

// NVRTC 12.8 has only the first macro, and 13.0 has none like it for sm_121a.
#if defined(__CUDA_ARCH_FEAT_SM120_ALL) || \
    (defined(__CUDA_ARCH_SPECIFIC__) && __CUDA_ARCH__ >= 1200)
constexpr bool kHasBlockScaledMma = true;
#else
constexpr bool kHasBlockScaledMma = false;
#endif

#define FP8RT_MMA_BLOCK_SCALED(shape, types)                                                     \
  asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X." shape ".row.col.f32." types   \
      ".f32.ue8m0 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, " \
      "%11, {0, 0};"                                                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(of_a), "r"(of_b))

/// The scales are e8m0, in the low bytes. Of lanes 4g to 4g + 3, the first two bring those of rows
/// g and g + 8 of `a`, and the first that of column g of `b`.
template <DType A, DType B>
FP8RT_DEVICE void mma_block_scaled(const u32* a, const u32* b, u32 of_a, u32 of_b, float* sums) {
  FP8RT_WITH_FORMATS(FP8RT_MMA_BLOCK_SCALED)
}

#undef FP8RT_MMA_BLOCK_SCALED
#undef FP8RT_WITH_FORMATS
#undef FP8RT_MMA_SYNC

}  // namespace fp8rt::sm80
