// NVIDIA's warps, barriers, atomics and conversions.
#pragma once

#include "common/types.h"

#define FP8RT_DEVICE __device__ __forceinline__
/// Lets a kernel index its argument at run time, which would otherwise copy it to the stack.
#define FP8RT_GRID_CONSTANT __grid_constant__
/// For a call of a long lambda. Unless that is inlined, all that it captures goes to the stack.
#define FP8RT_INLINED

namespace fp8rt {

constexpr int kWarpSize = 32;

/// Whether the GPU has `convert_to_fp8x2` for this format.
constexpr bool has_native_conversion(DType format) {
  return __CUDA_ARCH__ >= 890 && !is_fnuz(format);
}

FP8RT_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
FP8RT_DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

/// The 32 bits of high:low that start at bit `shift`, which is under 32.
FP8RT_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return __funnelshift_r(low, high, shift);
}

/// The bytes of high:low that have these numbers, with the first in the lowest place.
template <u32 A, u32 B, u32 C, u32 D>
FP8RT_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __byte_perm(low, high, A | B << 4 | C << 8 | D << 12);
}

/// Starts to bring global memory into L2. It reads nothing that the thread will see, so it may come
/// before `wait_for_previous_kernel`.
FP8RT_DEVICE void prefetch(Address address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

/// Loads multiples of 16 bytes that will not be read again, and so are the first to leave the
/// caches.
template <class T>
FP8RT_DEVICE void load_for_last_time(T& to, Address address) {
  static_assert(sizeof(T) % 16 == 0);
#pragma unroll
  for (int i = 0; i < T::kWords; i += 4) {
    u32* words = to.words + i;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address + i * sizeof(u32)));
  }
}

FP8RT_DEVICE void sync_block() { __syncthreads(); }

/// The value of the lane whose number differs in the bits of `mask`. The whole warp calls it.
FP8RT_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0U, value, mask); }

// A magnitude is neither negative nor NaN, so magnitudes are ordered as their bits are.

/// The whole warp calls it.
FP8RT_DEVICE float warp_max(float magnitude) {
  return float_of(__reduce_max_sync(~0U, bits_of(magnitude)));
}

FP8RT_DEVICE void atomic_max(Address address, float magnitude) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(address), "r"(bits_of(magnitude)) : "memory");
}

// Between the blocks of a launch. None of these orders other accesses, unless it says so.

/// Gives the earlier value. With `add`, ptxas would wait for it at once, to share it in the warp.
FP8RT_DEVICE u32 atomic_increment(Address address) {
  u32 before;
  asm volatile("atom.global.inc.u32 %0, [%1], 0x7FFFFFFF;"
               : "=r"(before)
               : "l"(address)
               : "memory");
  return before;
}

FP8RT_DEVICE u32 atomic_decrement(Address address) {
  return atomicSub(reinterpret_cast<u32*>(address), 1);
}

FP8RT_DEVICE bool compare_and_swap(Address address, u32 expected, u32 desired) {
  return atomicCAS(reinterpret_cast<u32*>(address), expected, desired) == expected;
}

/// Gives the earlier value.
FP8RT_DEVICE u32 atomic_or(Address address, u32 bits) {
  asm volatile("atom.global.or.b32 %0, [%1], %0;" : "+r"(bits) : "l"(address) : "memory");
  return bits;
}

FP8RT_DEVICE void atomic_add(Address address, u64 value) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// A load that the compiler neither splits nor moves down to its first use.
FP8RT_DEVICE void load_now(u32& to, Address address) {
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(to) : "l"(address));
}

FP8RT_DEVICE void load_now(u64& to, Address address) {
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(to) : "l"(address));
}

/// Later accesses come after it.
FP8RT_DEVICE u64 load_acquire(Address address) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

/// Whoever sees a later write of this thread also sees all that the thread has written or seen.
FP8RT_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

/// For each turn of a loop that waits for another block.
FP8RT_DEVICE void pause() {}

/// An object in global memory. Saying so spares each access the test for other address spaces.
template <class T>
FP8RT_DEVICE T& global(Address address) {
  return *static_cast<T*>(__cvta_global_to_generic(address));
}

/// Keeps what is computed from a value inside the loop that asks for it, where that spares spills.
FP8RT_DEVICE int unhoisted(int value) { return value; }
/// The same for a value that the whole warp has.
FP8RT_DEVICE int unhoisted_uniform(int value) { return value; }

// Each is within two ulps. The first two may flush subnormals to zero.

FP8RT_DEVICE float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FP8RT_DEVICE float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FP8RT_DEVICE float approximate_rsqrt(float value) { return rsqrtf(value); }

FP8RT_DEVICE float convert_from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FP8RT_DEVICE u32 convert_to_float16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FP8RT_DEVICE u32 convert_to_bfloat16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// a * b + c, in each half of a pair of 16-bit values. Results in bfloat16 must need no rounding.
template <DType Type>
FP8RT_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (Type == DType::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

/// fmaxf(a, fabsf(b)), in each half of a pair of 16-bit values.
template <DType Type>
FP8RT_DEVICE u32 max_abs_pair(u32 a, u32 b) {
  u32 pair;
  if constexpr (Type == DType::float16) {
    asm("{.reg .b32 m; abs.f16x2 m, %2; max.f16x2 %0, %1, m;}" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    asm("{.reg .b32 m; abs.bf16x2 m, %2; max.bf16x2 %0, %1, m;}" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

/// Rounds to nearest even. All that is too large saturates, infinities too, and NaN gives the
/// code that `nan_code` names.
template <DType Format>
FP8RT_DEVICE u16 convert_to_fp8x2(float low, float high) {
  static_assert(has_native_conversion(Format));
  u16 pair;
  if constexpr (Format == DType::e4m3fn) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace fp8rt
