// The words of CUDA C++ that the kernels use, from clang's builtins alone. hiprtc has its own,
// which differ between releases, and plain clang has none.
#pragma once

#include "common/types.h"

#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#endif

#define FP8RT_GRID_CONSTANT
#define FP8RT_INLINED [[clang::always_inline]]
#define FP8RT_DEVICE __device__ __forceinline__

// The second bound, of blocks to a multiprocessor, suits NVIDIA's registers and shared memory. Here
// it could not be met or would cause spills, so a kernel can count on only one.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

#define threadIdx (::fp8rt::thread_index())
#define blockIdx (::fp8rt::block_index_in_grid())
#define blockDim (::fp8rt::block_extent())
#define gridDim (::fp8rt::grid_extent())

namespace fp8rt {

#ifdef __GFX9__
constexpr int kWarpSize = 64;
#else
constexpr int kWarpSize = 32;
#endif

/// Blocks extend along x alone.
struct Triple {
  u32 x;
  u32 y;
  u32 z;
};

FP8RT_DEVICE Triple thread_index() { return {__builtin_amdgcn_workitem_id_x(), 0, 0}; }
FP8RT_DEVICE Triple block_extent() { return {__builtin_amdgcn_workgroup_size_x(), 1, 1}; }

FP8RT_DEVICE Triple block_index_in_grid() {
  return {__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(),
          __builtin_amdgcn_workgroup_id_z()};
}

/// The hardware counts a grid in threads.
FP8RT_DEVICE Triple grid_extent() {
  return {__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(),
          __builtin_amdgcn_grid_size_y(), __builtin_amdgcn_grid_size_z()};
}

FP8RT_DEVICE float fabsf(float value) { return __builtin_fabsf(value); }
FP8RT_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
FP8RT_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
FP8RT_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

/// For integers.
template <class A, class B>
FP8RT_DEVICE auto min(A a, B b) {
  using Both = decltype(a | b);
  return static_cast<Both>(b) < static_cast<Both>(a) ? static_cast<Both>(b) : static_cast<Both>(a);
}

template <class A, class B>
FP8RT_DEVICE auto max(A a, B b) {
  using Both = decltype(a | b);
  return static_cast<Both>(a) < static_cast<Both>(b) ? static_cast<Both>(b) : static_cast<Both>(a);
}

}  // namespace fp8rt
