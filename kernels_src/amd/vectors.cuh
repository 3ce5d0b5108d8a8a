// The types that the matrix builtins take.
#pragma once

#include "mma/options.cuh"

namespace fp8rt::amd {

using fp8rt::is_e5m2;  // AMD calls these formats bf8, and the others fp8.
using mma::Vector;

/// The bits of as many words as the vector has room for.
template <class To>
FP8RT_DEVICE To from_words(const u32* words) {
  constexpr int kCount = sizeof(To) / 4;
  Vector<u32, kCount> vector;
#pragma unroll
  for (int index = 0; index < kCount; ++index) vector[index] = words[index];
  return __builtin_bit_cast(To, vector);
}

}  // namespace fp8rt::amd
