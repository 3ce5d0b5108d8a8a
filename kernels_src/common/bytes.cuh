// Moving bytes: within registers, and into the cache.
#pragma once

#include "common/intrinsics.cuh"

namespace fp8rt {

/// The bytes of high:low that have these numbers, with the first in the lowest place.
template <u32 A, u32 B, u32 C, u32 D>
FP8RT_DEVICE u32 pick_bytes(u32 low, u32 high) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_perm(high, low, A | B << 8 | C << 16 | D << 24);
#else
  return __byte_perm(low, high, A | B << 4 | C << 8 | D << 12);
#endif
}

/// Starts to bring global memory into L2. It reads nothing that the thread will see, so it may come
/// before `wait_for_previous_kernel`.
FP8RT_DEVICE void prefetch([[maybe_unused]] Address address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
#endif
}

}  // namespace fp8rt
