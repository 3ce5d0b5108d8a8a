// Arithmetic on runs of a real dtype. It works a word at a time, which for the 16-bit dtypes is two
// values to an instruction.
#pragma once

#include "common/convert.cuh"
#include "portable/runs.cuh"

namespace fp8rt::portable {

template <DType Type>
using Values = Run<size_of(Type)>;

template <DType Type>
FP8RT_DEVICE float value_of(const Values<Type>& run, int index) {
  return widen<Type>(run.element(index));
}

/// Applies `nan_if_infinite` to every value. All that follows here expects that to be done.
template <DType Type, int Count>
FP8RT_DEVICE void spoil_infinities(Values<Type> (&runs)[Count]) {
#pragma unroll
  for (Values<Type>& run : runs) {
#pragma unroll
    for (u32& word : run.words) {
      if constexpr (Type == DType::float32) {
        word = bits_of(nan_if_infinite(float_of(word)));
      } else {
        word = fma_pair<Type>(word, 0, word);
      }
    }
  }
}

/// Applies `nan_if_overflowing` to every value.
template <DType Type, DType Format, int Count>
FP8RT_DEVICE void spoil_overflows(Values<Type> (&runs)[Count], float multiplier) {
  constexpr u32 kNan = ~0U >> (32 - 8 * size_of(Type));
#pragma unroll
  for (Values<Type>& run : runs) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (fabsf(value_of<Type>(run, i) * multiplier) > largest_value(Format)) run.insert(i, kNan);
    }
  }
}

/// Raises each magnitude in `largest` to that of the value in the same part of `word`.
template <DType Type>
FP8RT_DEVICE u32 raise(u32 largest, u32 word) {
  if constexpr (Type == DType::float32) {
    return bits_of(fmaxf(float_of(largest), fabsf(float_of(word))));
  } else {
    return max_abs_pair<Type>(largest, word);
  }
}

/// The amax of `Count` consecutive runs.
template <DType Type, int Count = 1>
FP8RT_DEVICE float amax_of(const Values<Type>* runs) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (const u32 word : runs[i].words) largest = raise<Type>(largest, word);
  }
  if constexpr (Type == DType::float32) return float_of(largest);
  return fmaxf(widen<Type>(largest), widen<Type>(largest >> 16));
}

/// The amax of each position, over all the runs.
template <DType Type, int Count>
FP8RT_DEVICE Values<Type> amax_down(const Values<Type> (&runs)[Count]) {
  Values<Type> largest{};
#pragma unroll
  for (const Values<Type>& run : runs) {
#pragma unroll
    for (int i = 0; i < Values<Type>::kWords; ++i) {
      largest.words[i] = raise<Type>(largest.words[i], run.words[i]);
    }
  }
  return largest;
}

/// The codes of a run whose scaled values are `scaled(0)`, `scaled(1)` and so on.
template <DType Format, class Scaled>
FP8RT_DEVICE Run<1> round_run(Scaled scaled) {
  Run<1> codes{};
#pragma unroll
  for (int i = 0; i < kRunLength; i += 2) {
    codes.insert(i, round_pair<Format>(scaled(i), scaled(i + 1)));
  }
  return codes;
}

/// The codes of runs that share a multiplier.
template <DType Type, DType Format, int Count>
FP8RT_DEVICE void encode_runs(const Values<Type> (&runs)[Count], float multiplier,
                              Run<1> (&codes)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    codes[i] = round_run<Format>([&](int at) { return value_of<Type>(runs[i], at) * multiplier; });
  }
}

}  // namespace fp8rt::portable
