// Fragments for mma.sync. One of sums is two of its 16x8 results, side by side.
#pragma once

#include "mma/stage.cuh"
#include "mma/widen.cuh"
#include "sm80/ptx.cuh"

namespace fp8rt::mma {

constexpr int kSliceBytes = 2 * kChunkBytes;
constexpr bool kWidensHere = kTile.widening == Widening::warp;
/// From sm_90 to sm_110, ptxas makes several instructions of each FP8 one.
constexpr bool kIsEmulated = !kWidens && __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200;
constexpr bool kUnrollsSlices = !kIsEmulated;
/// It serves other scales too, with exponents that mean 1: on a GeForce it has twice the rate.
constexpr bool kIsBlockScaled = !kWidens && sm80::kHasBlockScaledMma;
constexpr bool kMayCarrySlice = !kWidensHere;
constexpr int kAdjacentSums = 2;

FP8RT_DEVICE u32 sum_row(int index) { return index / 2 % 2 * 8 + lane() / 4; }
FP8RT_DEVICE u32 sum_col(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

/// Of the lhs, each part is one instruction's `a`. Of the rhs, it is the `b` of two.
struct Fragment {
  static constexpr int kParts = kWidensHere ? 2 : 1;
  u32 parts[kParts][4];
  u32 exponents[2];  ///< For each of those instructions, if it takes MXFP8's.
};

// The four matrices of a read are the upper and the lower 8 rows of two chunks, in the order that
// the instruction wants its registers. These bits of a matrix's index tell which it is.
constexpr int lower_bit(Role role) { return role == Role::lhs ? 1 : 2; }
constexpr int chunk_bit(Role role) { return role == Role::lhs ? 2 : 1; }

template <Role Of>
FP8RT_DEVICE Fragment read_fragment(const Panel& panel, u32 row, u32 byte) {
  const u32 own = lane() / 8;
  u32 words[4];
  sm80::load_four_matrices(words, panel.at(row + own / lower_bit(Of) % 2 * 8 + lane() % 8,
                                           byte + own / chunk_bit(Of) % 2 * kChunkBytes));
  Fragment fragment;
  if constexpr (kIsMx && kIsBlockScaled) {
    unrolled<2>([&](int half) {
      const u32 lower = Of == Role::lhs ? lane() % 2 : half;
      fragment.exponents[half] = panel.exponent(row + lower * 8 + lane() / 4, byte / kMxLength);
    });
  }
  unrolled<4>([&](int matrix) {
    if constexpr (kWidensHere) {
      // A chunk becomes a part, in which a word's two pairs take the places of the two chunks.
      constexpr DType kFormat = Of == Role::lhs ? kLhs : kRhs;
      u32* part = fragment.parts[matrix / chunk_bit(Of) % 2];
      part[matrix & lower_bit(Of)] = widen_pair<kFormat>(words[matrix], false);
      part[matrix | chunk_bit(Of)] = widen_pair<kFormat>(words[matrix], true);
    } else {
      fragment.parts[0][matrix] = words[matrix];
    }
  });
  return fragment;
}

FP8RT_DEVICE void multiply(const Fragment& lhs, const Fragment& rhs, float (&sums)[kLaneSums]) {
  unrolled<Fragment::kParts>([&](int part) {
    unrolled<2>([&](int half) {
      const u32* b = rhs.parts[part] + 2 * half;
      if constexpr (kWidensToBfloat16) {
        sm80::mma_bfloat16(lhs.parts[part], b, sums + 4 * half);
      } else if constexpr (kWidens) {
        sm80::mma_float16(lhs.parts[part], b, sums + 4 * half);
      } else if constexpr (kIsBlockScaled) {
        sm80::mma_block_scaled<kLhs, kRhs>(lhs.parts[part], b,
                                           kIsMx ? lhs.exponents[half] : kE8m0One,
                                           kIsMx ? rhs.exponents[half] : kE8m0One, sums + 4 * half);
      } else {
        sm80::mma_fp8<kLhs, kRhs>(lhs.parts[part], b, sums + 4 * half);
      }
    });
  });
}

}  // namespace fp8rt::mma
