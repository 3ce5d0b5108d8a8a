// How one step's operands and scales lie in shared memory.
#pragma once

#include "mma/options.cuh"

namespace fp8rt::mma {

/// The bytes that all of shared memory's banks cover once.
#ifdef __gfx950__
constexpr int kBankBytes = 256;
#else
constexpr int kBankBytes = 128;
#endif

constexpr int kRowBytes = kTile.row_bytes();

/// One operand's part of a stage.
struct Panel {
  u8* rows;
  float* scales;  ///< One for each row, if they change along K. MXFP8 has `exponent` instead.

  FP8RT_DEVICE u8& exponent(u32 row, u32 block) const {
    return reinterpret_cast<u8*>(scales)[row * kStepBlocks + block];
  }

  /// Without its first `count` rows, a multiple of 16.
  FP8RT_DEVICE Panel below(int count) const {
    return {rows + count * kRowBytes, reinterpret_cast<float*>(&exponent(count, 0))};
  }

  /// Each row has its chunks in another order, so that a column of them is spread over the banks.
  /// The orders repeat every 16 rows, if not sooner.
  FP8RT_DEVICE u8* at(u32 row, u32 byte) const {
    constexpr int kSpan = kRowBytes < kBankBytes ? kRowBytes : kBankBytes;
    const u32 order = row / (kBankBytes / kSpan) * kChunkBytes % kSpan;
    return rows + (row * kRowBytes + (byte ^ order));
  }
};

struct Stage {
  Panel lhs;
  Panel rhs;

  /// Each team has its own ring of stages.
  static FP8RT_DEVICE Stage of_team(u8* shared, u32 index) {
    u8* rows = shared + (team() * kStages + index) * kStageBytes;
    auto* scales = reinterpret_cast<float*>(rows + (kRows + kCols) * kRowBytes);
    constexpr int kLhsWords = kIsMx ? kRows * kStepBlocks / 4 : kRows;
    return {{rows, scales}, {rows + kRows * kRowBytes, scales + kLhsWords}};
  }
};

/// Where a chunk of codes goes. Widened, it fills two.
struct Place {
  Chunk* chunks[kValueBytes];
};

}  // namespace fp8rt::mma
