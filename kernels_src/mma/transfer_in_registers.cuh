// Transfers that wait in registers: they are loaded during one step, and written to shared memory
// during the next. Codes can be widened on the way.
#pragma once

#include "mma/stage.cuh"
#include "mma/widen.cuh"

#ifndef __AMDGCN__
#include "sm80/ptx.cuh"
#endif

namespace fp8rt::mma {

constexpr bool kTransfersInRegisters = true;

#ifdef __AMDGCN__
/// Clang waits for all loads at the start of a step, so a late one would have no time to arrive.
constexpr bool kTransfersMaySpread = false;
#else
constexpr bool kTransfersMaySpread = kStages > 1;
#endif

template <DType Format>
class CodeTransfer {
 public:
  FP8RT_DEVICE void start(const Place& /*to*/, Address from, bool wanted) {
#ifdef __AMDGCN__
    if (wanted) codes_ = global<Chunk>(from);
#else
    sm80::load_chunk(codes_.elements, from, wanted);
#endif
  }

  /// An aligned chunk lies within one page, so if any of it may be read, all of it may.
  FP8RT_DEVICE void start_part(const Place& to, Address from, int bytes, bool wanted) {
    start(to, from, wanted && bytes > 0);
    unrolled<4>([&](int word) {
      const int kept = max(bytes - 4 * word, 0);
      if (kept < 4) codes_[word] &= (1U << 8 * kept) - 1;
    });
  }

  FP8RT_DEVICE u32 word(int index) const { return codes_[index]; }

  FP8RT_DEVICE void finish(const Place& to) const {
    if constexpr (kWidens) {
      unrolled<2>([&](int half) {
        Chunk values;
        unrolled<4>([&](int word) { values[word] = widen_pair<Format>(codes_[word], half); });
        *to.chunks[half] = values;
      });
    } else {
      *to.chunks[0] = codes_;
    }
  }

 private:
  Chunk codes_{};
};

/// As many 16-bit values as a chunk has codes, which end up in the order that widening gives those.
template <DType Type>
  requires(is_real(Type))
class CodeTransfer<Type> {
 public:
  FP8RT_DEVICE void start(const Place& to, Address from, bool wanted) {
    unrolled<2>([&](int half) { halves_[half].start(to, from + half * kChunkBytes, wanted); });
  }

  FP8RT_DEVICE void start_part(const Place& to, Address from, int count, bool wanted) {
    unrolled<2>([&](int half) {
      halves_[half].start_part(to, from + half * kChunkBytes, 2 * count - half * kChunkBytes,
                               wanted);
    });
  }

  FP8RT_DEVICE void finish(const Place& to) const {
    Chunk even;
    Chunk odd;
    unrolled<4>([&](int word) {
      const u32 first = halves_[word / 2].word(word % 2 * 2);
      const u32 second = halves_[word / 2].word(word % 2 * 2 + 1);
      even[word] = (first & 0xFFFF) | second << 16;
      odd[word] = first >> 16 | (second & 0xFFFF0000);
    });
    *to.chunks[0] = even;
    *to.chunks[1] = odd;
  }

 private:
  CodeTransfer<DType::uint8> halves_[2];
};

class ScaleTransfer {
 public:
  FP8RT_DEVICE void start(float* /*to*/, Address from, bool wanted) {
    scale_ = wanted ? global<float>(from) : 0.0F;
  }

  FP8RT_DEVICE void finish(float* to) const { *to = scale_; }

 private:
  float scale_;
};

// The compiler waits for a load where its registers are first used.

FP8RT_DEVICE void commit_transfers() {}

template <int Pending>
FP8RT_DEVICE void wait_for_transfers() {}

}  // namespace fp8rt::mma
