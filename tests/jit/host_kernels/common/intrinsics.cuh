// The host's version of kernels_src/common/intrinsics.cuh, as far as these kernels use it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/types.h"
#include "grid.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
// NOLINTEND(bugprone-reserved-identifier)
#define FP8RT_DEVICE inline
#define FP8RT_INLINED

// NOLINTBEGIN(misc-use-internal-linkage): clang-tidy does not take a .cuh for a header.
namespace fp8rt {

using std::max;
using std::min;

inline const test::Index& threadIdx = test::position.thread;
inline const test::Index& blockIdx = test::position.block;
inline const test::Index& blockDim = test::position.threads;
inline const test::Index& gridDim = test::position.blocks;

constexpr bool has_native_conversion(DType /*format*/) { return false; }
template <DType Format>
u16 convert_to_fp8x2(float low, float high) = delete;

inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }
inline float approximate_exp2(float value) { return std::exp2(value); }
inline float approximate_reciprocal(float value) { return 1 / value; }

inline u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return static_cast<u32>((u64{high} << 32 | low) >> shift);
}

/// Named only by a template that no kernel here uses.
template <u32... Bytes>
u32 pick_bytes(u32 low, u32 high);

inline int unhoisted_uniform(int value) { return value; }

inline void prefetch(Address /*address*/) {}

inline void sync_block() { test::wait_for_block(); }

template <class T>
T& global(Address address) {
  return *reinterpret_cast<T*>(address);
}

// Multiplying by 2^112 or its inverse moves between the exponents of float16 and float32.

inline float convert_from_float16(u16 bits) {
  const u32 fields = (bits & 0x7FFFU) << 13;
  const bool is_finite = (bits & 0x7C00) != 0x7C00;
  const float magnitude = is_finite ? float_of(fields) * 0x1p112F : float_of(fields | 0x7F800000);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

inline u32 shift_to_nearest_even(u32 bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline u32 float16_of(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const u32 magnitude = shift_to_nearest_even(bits_of(std::abs(value) * 0x1p-112F), 13);
  return (bits_of(value) >> 16 & 0x8000) | min(magnitude, 0x7C00U);
}

inline u32 bfloat16_of(float value) {
  return std::isnan(value) ? 0x7FFF : shift_to_nearest_even(bits_of(value), 16);
}

inline u32 convert_to_float16x2(float low, float high) {
  return float16_of(low) | float16_of(high) << 16;
}

inline u32 convert_to_bfloat16x2(float low, float high) {
  return bfloat16_of(low) | bfloat16_of(high) << 16;
}

}  // namespace fp8rt
// NOLINTEND(misc-use-internal-linkage)
