// AMD's version of intrinsics_nvidia.cuh. A warp is a wave, of 64 lanes or of 32.
#pragma once

#include "common/language_amd.cuh"
#include "common/types.h"

// Early releases of ROCm 6 have these only under names that later ones deprecate.
#ifndef __MEMORY_SCOPE_DEVICE
#define __MEMORY_SCOPE_DEVICE __HIP_MEMORY_SCOPE_AGENT
#define __scoped_atomic_load_n __hip_atomic_load
#define __scoped_atomic_fetch_add __hip_atomic_fetch_add
#define __scoped_atomic_fetch_max __hip_atomic_fetch_max
#define __scoped_atomic_fetch_or __hip_atomic_fetch_or
#endif

namespace fp8rt {

/// The same instructions make one family of formats on one chip, and the other on the next.
constexpr bool has_native_conversion([[maybe_unused]] DType format) {
#if defined(__gfx942__)
  return is_fnuz(format);
#elif defined(__gfx950__) || defined(__gfx1200__) || defined(__gfx1201__)
  return !is_fnuz(format);
#else
  return false;
#endif
}

FP8RT_DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
FP8RT_DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

FP8RT_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return __builtin_amdgcn_alignbit(high, low, shift);
}

template <u32 A, u32 B, u32 C, u32 D>
FP8RT_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __builtin_amdgcn_perm(high, low, A | B << 8 | C << 16 | D << 24);
}

FP8RT_DEVICE void prefetch(Address /*address*/) {}

FP8RT_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

FP8RT_DEVICE float shuffle_xor(float value, int mask) {
  const u32 source = threadIdx.x % kWarpSize ^ mask;
  return float_of(__builtin_amdgcn_ds_bpermute(source * sizeof(u32), bits_of(value)));
}

/// The patterns in which a lane can read another of its row of 16 as part of an instruction.
enum class RowPattern : int {
  swap_neighbours = 0xB1,
  swap_pairs = 0x4E,
  mirror_halves = 0x141,
  mirror = 0x140,
};

template <RowPattern Pattern>
FP8RT_DEVICE u32 max_with_partner(u32 bits) {
  const u32 partner = __builtin_amdgcn_update_dpp(0, static_cast<int>(bits),
                                                  static_cast<int>(Pattern), 0xF, 0xF, true);
  return max(bits, partner);
}

FP8RT_DEVICE float warp_max(float magnitude) {
  u32 of_row = max_with_partner<RowPattern::swap_neighbours>(bits_of(magnitude));
  of_row = max_with_partner<RowPattern::swap_pairs>(of_row);
  of_row = max_with_partner<RowPattern::mirror_halves>(of_row);
  of_row = max_with_partner<RowPattern::mirror>(of_row);
  u32 largest = 0;
#pragma unroll
  for (int lane = 0; lane < kWarpSize; lane += 16) {
    largest = max(largest, static_cast<u32>(__builtin_amdgcn_readlane(of_row, lane)));
  }
  return float_of(largest);
}

template <class T>
FP8RT_DEVICE T& global(Address address) {
  // Only a C cast can change the address space.
  return *(T*)reinterpret_cast<__attribute__((address_space(1))) char*>(address);
}

template <class T>
FP8RT_DEVICE void load_for_last_time(T& to, Address address) {
  to = global<T>(address);
}

FP8RT_DEVICE void atomic_max(Address address, float magnitude) {
  __scoped_atomic_fetch_max(&global<u32>(address), bits_of(magnitude), __ATOMIC_RELAXED,
                            __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE u32 atomic_increment(Address address) {
  return __scoped_atomic_fetch_add(&global<u32>(address), 1U, __ATOMIC_RELAXED,
                                   __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE u32 atomic_decrement(Address address) {
  return __scoped_atomic_fetch_add(&global<u32>(address), ~0U, __ATOMIC_RELAXED,
                                   __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE bool compare_and_swap(Address address, u32 expected, u32 desired) {
  return __atomic_compare_exchange_n(&global<u32>(address), &expected, desired, false,
                                     __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

FP8RT_DEVICE u32 atomic_or(Address address, u32 bits) {
  return __scoped_atomic_fetch_or(&global<u32>(address), bits, __ATOMIC_RELAXED,
                                  __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE void atomic_add(Address address, u64 value) {
  __scoped_atomic_fetch_add(&global<u64>(address), value, __ATOMIC_RELEASE, __MEMORY_SCOPE_DEVICE);
}

template <class T>
FP8RT_DEVICE void load_now(T& to, Address address) {
  to = __scoped_atomic_load_n(&global<T>(address), __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE u64 load_acquire(Address address) {
  return __scoped_atomic_load_n(&global<u64>(address), __ATOMIC_ACQUIRE, __MEMORY_SCOPE_DEVICE);
}

FP8RT_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

FP8RT_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

FP8RT_DEVICE int unhoisted(int value) {
  // LLVM would keep the address of each of a thread's elements in a register of its own.
  float bits = float_of(value);
  asm volatile("" : "+v"(bits));
  return bits_of(bits);
}

FP8RT_DEVICE int unhoisted_uniform(int value) {
  // As an index, it keeps LLVM from loading all of a large argument at the kernel's start.
  return __builtin_amdgcn_readfirstlane(unhoisted(value));
}

FP8RT_DEVICE float approximate_exp2(float value) { return __builtin_exp2f(value); }
FP8RT_DEVICE float approximate_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
FP8RT_DEVICE float approximate_rsqrt(float value) { return 1 / __builtin_sqrtf(value); }

FP8RT_DEVICE float convert_from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

FP8RT_DEVICE u32 convert_to_float16(float value) {
  // LLVM would merge a product into its conversion, as a multiply-add that loses the sign of zero.
  asm("" : "+v"(value));
  return __builtin_bit_cast(u16, static_cast<_Float16>(value));
}

FP8RT_DEVICE u32 convert_to_bfloat16(float value) {
  const u32 bits = bits_of(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

FP8RT_DEVICE u32 convert_to_float16x2(float low, float high) {
  return convert_to_float16(low) | convert_to_float16(high) << 16;
}

FP8RT_DEVICE u32 convert_to_bfloat16x2(float low, float high) {
  return convert_to_bfloat16(low) | convert_to_bfloat16(high) << 16;
}

using Float16x2 = _Float16 __attribute__((ext_vector_type(2)));

FP8RT_DEVICE float low_bfloat16(u32 pair) { return float_of(pair << 16); }
FP8RT_DEVICE float high_bfloat16(u32 pair) { return float_of(pair & 0xFFFF0000); }

/// For values that bfloat16 holds exactly, and for quiet NaNs.
FP8RT_DEVICE u32 join_bfloat16(float low, float high) {
  return __builtin_amdgcn_perm(bits_of(high), bits_of(low), 0x07060302);
}

template <DType Type>
FP8RT_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (Type == DType::float16) {
    return __builtin_bit_cast(u32, __builtin_elementwise_fma(__builtin_bit_cast(Float16x2, a),
                                                             __builtin_bit_cast(Float16x2, b),
                                                             __builtin_bit_cast(Float16x2, c)));
  } else {
    return join_bfloat16(fmaf(low_bfloat16(a), low_bfloat16(b), low_bfloat16(c)),
                         fmaf(high_bfloat16(a), high_bfloat16(b), high_bfloat16(c)));
  }
}

template <DType Type>
FP8RT_DEVICE u32 max_abs_pair(u32 a, u32 b) {
  b &= 0x7FFF7FFF;
  if constexpr (Type == DType::float16) {
    const auto first = __builtin_bit_cast(Float16x2, a);
    const auto second = __builtin_bit_cast(Float16x2, b);
    const _Float16 low = __builtin_fmaxf16(first.x, second.x);
    const _Float16 high = __builtin_fmaxf16(first.y, second.y);
    return __builtin_bit_cast(u32, Float16x2{low, high});
  } else {
    return join_bfloat16(fmaxf(low_bfloat16(a), low_bfloat16(b)),
                         fmaxf(high_bfloat16(a), high_bfloat16(b)));
  }
}

/// The instruction is trusted only with finite values within the format's range. It does not
/// saturate, and the OCP formats have several NaNs for it to choose from.
template <DType Format>
FP8RT_DEVICE u16 convert_to_fp8x2(float low, float high) {
  static_assert(has_native_conversion(Format));
  constexpr float kLargest = largest_value(Format);
  const float first = __builtin_amdgcn_fmed3f(low, -kLargest, kLargest);
  const float second = __builtin_amdgcn_fmed3f(high, -kLargest, kLargest);
  u32 pair;
  if constexpr (Format == DType::e4m3fn || Format == DType::e4m3fnuz) {
    pair = __builtin_amdgcn_cvt_pk_fp8_f32(first, second, 0, false);
  } else {
    pair = __builtin_amdgcn_cvt_pk_bf8_f32(first, second, 0, false);
  }
  if (low != low) pair = (pair & 0xFF00) | nan_code(Format);
  if (high != high) pair = (pair & 0x00FF) | nan_code(Format) << 8;
  return static_cast<u16>(pair);
}

}  // namespace fp8rt
