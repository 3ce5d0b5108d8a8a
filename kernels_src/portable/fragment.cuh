// A thread's fragment: kVectorLength vectors, which it can transpose, sum or cache.
#pragma once

#include "portable/quantize.h"
#include "portable/values.cuh"

namespace fp8rt::portable {

template <int Size>
using Fragment = Vector<Size>[kVectorLength];

using Bytes16 = Vector<1, kAccessBytes>;

extern __shared__ Bytes16 dynamic_shared[];

/// Four words, as the rows of a square of bytes.
FP8RT_DEVICE void transpose_words(u32 a, u32 b, u32 c, u32 d, Vector<1>* columns, int word) {
  const u32 ab_left = pick_bytes<0, 4, 1, 5>(a, b);
  const u32 ab_right = pick_bytes<2, 6, 3, 7>(a, b);
  const u32 cd_left = pick_bytes<0, 4, 1, 5>(c, d);
  const u32 cd_right = pick_bytes<2, 6, 3, 7>(c, d);
  columns[0].words[word] = pick_bytes<0, 1, 4, 5>(ab_left, cd_left);
  columns[1].words[word] = pick_bytes<2, 3, 6, 7>(ab_left, cd_left);
  columns[2].words[word] = pick_bytes<0, 1, 4, 5>(ab_right, cd_right);
  columns[3].words[word] = pick_bytes<2, 3, 6, 7>(ab_right, cd_right);
}

FP8RT_DEVICE void transpose(const Fragment<1>& rows, Fragment<1>& columns) {
#pragma unroll
  for (int down = 0; down < 2; ++down) {
#pragma unroll
    for (int across = 0; across < 2; ++across) {
      const Vector<1>* four = rows + 4 * down;
      transpose_words(four[0].words[across], four[1].words[across], four[2].words[across],
                      four[3].words[across], columns + 4 * across, down);
    }
  }
}

/// Writes the sums down the columns of 32 consecutive threads' fragments, which lie `Across` side
/// by side, to their row of `sums`. That is float32, with aligned rows of whole vectors.
template <DType Type, int Across>
FP8RT_DEVICE void sum_columns(const Fragment<size_of(Type)>& fragment, const Place& place,
                              const View& sums) {
  constexpr int kRows = summed_rows(Across);
  const i64 row = static_cast<u64>(place.row) / kRows;
  const bool writes = place.row % kRows == 0 && sums.contains(row, place.col);
  // In halves, since registers are short.
#pragma unroll
  for (int first = 0; first < kVectorLength; first += Bytes16::kWords) {
    Bytes16 quad;
#pragma unroll
    for (int i = 0; i < Bytes16::kWords; ++i) {
      float sum = value_of<Type>(fragment[0], first + i);
#pragma unroll
      for (int down = 1; down < kVectorLength; ++down)
        sum += value_of<Type>(fragment[down], first + i);
#pragma unroll
      for (int mask = Across; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
      quad.words[i] = bits_of(sum);
    }
    const i64 offset = row * sums.row_stride + place.col + first;
    if (writes) global<Bytes16>(sums.address + offset * sizeof(float)) = quad;
  }
}

/// A thread's own room in dynamic shared memory, for any number of fragments.
template <int Size>
class SharedFragments {
 public:
  static FP8RT_DEVICE void put(const Fragment<Size>& fragment, int slot) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const u32* words = fragment[i / kPartsOfVector].words + i % kPartsOfVector * Bytes16::kWords;
      part(slot, i) = {{words[0], words[1], words[2], words[3]}};
    }
  }

  static FP8RT_DEVICE void take(Fragment<Size>& fragment, int slot) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      u32* words = fragment[i / kPartsOfVector].words + i % kPartsOfVector * Bytes16::kWords;
      const Bytes16 kept = part(slot, i);
#pragma unroll
      for (int word = 0; word < Bytes16::kWords; ++word) words[word] = kept.words[word];
    }
  }

 private:
  static constexpr int kPartsOfVector = Size * kVectorLength / kAccessBytes;
  static constexpr int kParts = kVectorLength * kPartsOfVector;

  static FP8RT_DEVICE Bytes16& part(int slot, int index) {
    return dynamic_shared[(slot * kParts + index) * blockDim.x + threadIdx.x];
  }
};

}  // namespace fp8rt::portable
