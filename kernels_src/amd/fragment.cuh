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

/// The groups of lanes that divide an instruction's K.
constexpr int kLaneGroups = kWarpSize / kSide;

#ifdef FP8RT_HAS_SCALED_MFMA
/// It serves other scales too, with exponents that mean 1, if a step is long enough for it.
constexpr bool kIsBlockScaled = !kWidens && kStepBlocks >= kLaneGroups;
#else
constexpr bool kIsBlockScaled = false;
#endif

/// What each lane brings to one instruction.
constexpr int kInstructionWords = kIsBlockScaled ? 8 : kWidens ? amd::kFloat16Words : 2;
/// One read of LDS feeds `kpack` of them, unless each would then mix two blocks of MXFP8.
constexpr bool kPacks = !kIsMx || kWidens || kLaneGroups * kChunkBytes <= kMxLength;
constexpr int kFragmentWords = kInstructionWords * (kPacks ? FP8RT_KPACK : 1);
constexpr int kReads = kIsBlockScaled ? 2 : 1;
constexpr int kReadWords = kFragmentWords / kReads;
static_assert(kReadWords * 4 <= kChunkBytes && kTile.widening != Widening::warp);
constexpr int kSliceBytes = kLaneGroups * kFragmentWords * 4;
constexpr bool kUnrollsSlices = true;
constexpr bool kMayCarrySlice = false;
constexpr int kAdjacentSums = 4;

FP8RT_DEVICE u32 sum_row(int /*index*/) { return lane() % kSide; }
FP8RT_DEVICE u32 sum_col(int index) { return amd::accumulator_row<kSide>(lane(), index); }

struct Fragment {
  u32 words[kFragmentWords];
  u32 exponent;  ///< If the instruction takes one.
};

template <Role>
FP8RT_DEVICE Fragment read_fragment(const Panel& panel, u32 row, u32 byte) {
  const u32 own_row = row + lane() % kSide;
  const u32 group = lane() / kSide;
  Fragment fragment;
  unrolled<kReads>([&](int read) {
    const u8* place = panel.at(own_row, byte + (read * kLaneGroups + group) * kReadWords * 4);
    const auto words = *reinterpret_cast<const Vector<u32, kReadWords>*>(place);
    unrolled<kReadWords>([&](int word) { fragment.words[read * kReadWords + word] = words[word]; });
  });
  fragment.exponent =
      kIsMx && kIsBlockScaled ? panel.exponent(own_row, byte / kMxLength + group) : kE8m0One;
  return fragment;
}

FP8RT_DEVICE void multiply(const Fragment& lhs, const Fragment& rhs, float (&sums)[kLaneSums]) {
  amd::Accumulator<kSide> accumulator;
  unrolled<kLaneSums>([&](int index) { accumulator[index] = sums[index]; });
  unrolled<kFragmentWords / kInstructionWords>([&](int part) {
    const u32* a = rhs.words + part * kInstructionWords;
    const u32* b = lhs.words + part * kInstructionWords;
    if constexpr (kIsBlockScaled) {
#ifdef FP8RT_HAS_SCALED_MFMA
      accumulator = amd::multiply_block_scaled<kSide, kRhs, kLhs>(a, b, rhs.exponent, lhs.exponent,
                                                                  accumulator);
#endif
    } else if constexpr (!kWidens) {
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
