// A thread's patch: kRunLength runs, which it can transpose, or put by, without any other thread.
#pragma once

#include "portable/runs.cuh"

namespace fp8rt::portable {

template <int Size>
using Patch = Run<Size>[kRunLength];

using Vector = Run<1, kVectorBytes>;

extern __shared__ Vector shelves[];

/// Four words, as the rows of a square of bytes.
FP8RT_DEVICE void transpose_words(u32 a, u32 b, u32 c, u32 d, Run<1>* columns, int word) {
  const u32 ab_left = pick_bytes<0, 4, 1, 5>(a, b);
  const u32 ab_right = pick_bytes<2, 6, 3, 7>(a, b);
  const u32 cd_left = pick_bytes<0, 4, 1, 5>(c, d);
  const u32 cd_right = pick_bytes<2, 6, 3, 7>(c, d);
  columns[0].words[word] = pick_bytes<0, 1, 4, 5>(ab_left, cd_left);
  columns[1].words[word] = pick_bytes<2, 3, 6, 7>(ab_left, cd_left);
  columns[2].words[word] = pick_bytes<0, 1, 4, 5>(ab_right, cd_right);
  columns[3].words[word] = pick_bytes<2, 3, 6, 7>(ab_right, cd_right);
}

FP8RT_DEVICE void transpose(const Patch<1>& rows, Patch<1>& columns) {
#pragma unroll
  for (int down = 0; down < 2; ++down) {
#pragma unroll
    for (int across = 0; across < 2; ++across) {
      const Run<1>* four = rows + 4 * down;
      transpose_words(four[0].words[across], four[1].words[across], four[2].words[across],
                      four[3].words[across], columns + 4 * across, down);
    }
  }
}

/// A thread's own room in dynamic shared memory, for any number of patches.
template <int Size>
class Shelf {
 public:
  static FP8RT_DEVICE void put(const Patch<Size>& patch, int slot) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const u32* words = patch[i / kVectorsOfRun].words + i % kVectorsOfRun * Vector::kWords;
      vector(slot, i) = {{words[0], words[1], words[2], words[3]}};
    }
  }

  static FP8RT_DEVICE void take(Patch<Size>& patch, int slot) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      u32* words = patch[i / kVectorsOfRun].words + i % kVectorsOfRun * Vector::kWords;
      const Vector kept = vector(slot, i);
#pragma unroll
      for (int word = 0; word < Vector::kWords; ++word) words[word] = kept.words[word];
    }
  }

 private:
  static constexpr int kVectorsOfRun = Size * kRunLength / kVectorBytes;
  static constexpr int kVectors = kRunLength * kVectorsOfRun;

  static FP8RT_DEVICE Vector& vector(int slot, int index) {
    return shelves[(slot * kVectors + index) * blockDim.x + threadIdx.x];
  }
};

}  // namespace fp8rt::portable
