// Fragments for MFMA and WMMA. The rhs is the instruction's first operand, which transposes its
// result, so that a lane's neighbouring sums lie along a row of the output.
#pragma once

#include "mma/stage.cuh"
#include "mma/widen.cuh"

#ifdef __GFX12__
#include "amd/wmma.cuh"
#else
#include "amd/mfma.cuh"
#endif

namespace fp8rt::mma {

/// What each lane brings to one instruction. One read of LDS feeds `kpack` of them.
constexpr int kInstructionWords = kWidens ? amd::kFloat16Words : 2;
constexpr int kFragmentWords = kInstructionWords * FP8RT_KPACK;
static_assert(kFragmentWords * 4 <= kChunkBytes && kTile.widening != Widening::warp);
constexpr int kSliceBytes = kWarpSize / kSide * kFragmentWords * 4;
constexpr bool kUnrollsSlices = true;
constexpr bool kMayCarrySlice = false;
constexpr int kAdjacentSums = 4;

FP8RT_DEVICE u32 sum_row(int /*index*/) { return lane() % kSide; }
FP8RT_DEVICE u32 sum_col(int index) { return amd::accumulator_row<kSide>(lane(), index); }

struct Fragment {
  u32 words[kFragmentWords];
};

FP8RT_DEVICE const u8* fragment_place(Role /*role*/, const Panel& panel, u32 row, u32 byte) {
  return panel.at(row + lane() % kSide, byte + lane() / kSide * kFragmentWords * 4);
}

template <Role>
FP8RT_DEVICE Fragment read_fragment(const u8* place) {
  const auto words = *reinterpret_cast<const Vector<u32, kFragmentWords>*>(place);
  Fragment fragment;
  unrolled<kFragmentWords>([&](int index) { fragment.words[index] = words[index]; });
  return fragment;
}

FP8RT_DEVICE void multiply(const Fragment& lhs, const Fragment& rhs, float (&sums)[kLaneSums]) {
  amd::Accumulator<kSide> accumulator;
  unrolled<kLaneSums>([&](int index) { accumulator[index] = sums[index]; });
  unrolled<kFragmentWords / kInstructionWords>([&](int part) {
    const u32* a = rhs.words + part * kInstructionWords;
    const u32* b = lhs.words + part * kInstructionWords;
    if constexpr (!kWidens) {
      accumulator = amd::multiply_fp8<kSide, kRhs, kLhs>(a, b, accumulator);
    } else if constexpr (kWidensToBfloat16) {
      accumulator = amd::multiply_bfloat16<kSide>(a, b, accumulator);
    } else {
      accumulator = amd::multiply_float16<kSide>(a, b, accumulator);
    }
  });
  unrolled<kLaneSums>([&](int index) { sums[index] = accumulator[index]; });
}

}  // namespace fp8rt::mma
