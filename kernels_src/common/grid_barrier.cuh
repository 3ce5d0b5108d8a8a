// A barrier among all the blocks of a cooperative launch, whose grid has one dimension.
//
// Its counter is the one that the vendor's driver gives each such launch. So it needs no memory of
// ours, which would have to be cleared, and kept apart for every stream and every graph.
#pragma once

#include "common/intrinsics.cuh"

#ifdef __AMDGCN__
extern "C" __device__ void __ockl_grid_sync();
#endif

namespace fp8rt {

#ifdef __AMDGCN__

/// As below, but the runtime's barrier is all one call.
class GridBarrier {
 public:
  FP8RT_DEVICE void arrive(bool /*publishes*/) { __ockl_grid_sync(); }
  FP8RT_DEVICE void wait() const {}
};

FP8RT_DEVICE float load_from_grid(Address address) {
  return float_of(
      __hip_atomic_load(&global<u32>(address), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT));
}

#else

/// Every thread makes each call, but only each block's first thread takes part. A block waits
/// between two arrivals, and need not wait after its last.
class GridBarrier {
 public:
  /// The thread's earlier writes are visible after the round only if it `publishes` them.
  FP8RT_DEVICE void arrive(bool publishes) {
    if (threadIdx.x != 0) return;
    if (publishes) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before_)
                 : "l"(counter()), "r"(share())
                 : "memory");
  }

  FP8RT_DEVICE void wait() const {
    if (threadIdx.x != 0) return;
    u32 now;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter()) : "memory");
    } while ((now ^ before_) < kTopBit);
  }

 private:
  // The driver's ABI, which cooperative groups compile into every program that uses them: the
  // counter is the second word at the address in two registers, and each round flips its top bit.
  static constexpr u32 kTopBit = 1U << 31;

  static FP8RT_DEVICE Address counter() {
    Address workspace;
    asm("{.reg .b32 low, high; mov.b32 low, %%envreg2; mov.b32 high, %%envreg1;\n"
        "mov.b64 %0, {low, high};}"
        : "=l"(workspace));
    return workspace + sizeof(u32);
  }

  static FP8RT_DEVICE u32 share() { return blockIdx.x == 0 ? kTopBit - (gridDim.x - 1) : 1; }

  u32 before_ = 0;
};

/// Reads what other blocks wrote before the last round.
FP8RT_DEVICE float load_from_grid(Address address) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
  return value;
}

#endif

}  // namespace fp8rt
