// Arithmetic on vectors of a real dtype. It works a word at a time, which for the 16-bit dtypes is
// two values to an instruction.
//
// Loops count with indices: NVRTC does not always unroll one over a range, which then puts the
// vectors on the stack.
#pragma once

#include "common/convert.cuh"
#include "portable/vectors.cuh"

namespace fp8rt::portable {

template <DType Type>
using Values = Vector<size_of(Type)>;

template <DType Type>
FP8RT_DEVICE float value_of(const Values<Type>& vector, int index) {
  return widen<Type>(vector.element(index));
}

/// The vector of `value(0)`, `value(1)` and so on, rounded to nearest even.
template <DType Type, class Value>
FP8RT_DEVICE Values<Type> round_values(Value value) {
  Values<Type> vector;
#pragma unroll
  for (int i = 0; i < Values<Type>::kWords; ++i) {
    if constexpr (Type == DType::float32) {
      vector.words[i] = bits_of(value(i));
    } else {
      vector.words[i] = pack_pair<Type>(value(2 * i), value(2 * i + 1));
    }
  }
  return vector;
}

/// Applies `nan_if_infinite` to every value. All that follows here expects that to be done.
template <DType Type, int Count>
FP8RT_DEVICE void infinities_to_nan(Values<Type> (&vectors)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (int at = 0; at < Values<Type>::kWords; ++at) {
      u32& word = vectors[i].words[at];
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
FP8RT_DEVICE void overflows_to_nan(Values<Type> (&vectors)[Count], float multiplier) {
  constexpr u32 kNan = ~0U >> (32 - 8 * size_of(Type));
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    Values<Type>& vector = vectors[index];
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      if (fabsf(value_of<Type>(vector, i) * multiplier) > largest_value(Format))
        vector.insert(i, kNan);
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

/// The amax of `Count` consecutive vectors.
template <DType Type, int Count = 1>
FP8RT_DEVICE float amax_of(const Values<Type>* vectors) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (const u32 word : vectors[i].words) largest = raise<Type>(largest, word);
  }
  if constexpr (Type == DType::float32) return float_of(largest);
  return fmaxf(widen<Type>(largest), widen<Type>(largest >> 16));
}

/// Does the work of `infinities_to_nan` and `amax_of`, but the first only where there is any.
template <DType Type, int Count>
FP8RT_DEVICE float finite_amax(Values<Type> (&vectors)[Count]) {
  float amax = amax_of<Type, Count>(vectors);
  if (bits_of(amax) == kInfinityBits) {
    infinities_to_nan<Type>(vectors);
    amax = amax_of<Type, Count>(vectors);
  }
  return amax;
}

/// The amax of each position, over all the vectors and any earlier amaxes.
template <DType Type, int Count>
FP8RT_DEVICE Values<Type> amax_down(const Values<Type> (&vectors)[Count],
                                    Values<Type> largest = {}) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
#pragma unroll
    for (int i = 0; i < Values<Type>::kWords; ++i) {
      largest.words[i] = raise<Type>(largest.words[i], vectors[index].words[i]);
    }
  }
  return largest;
}

/// The amax of each vector.
template <DType Type>
FP8RT_DEVICE Values<Type> amax_across(const Values<Type> (&vectors)[kVectorLength]) {
  u32 of_words[kVectorLength] = {};
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
#pragma unroll
    for (const u32 word : vectors[i].words) of_words[i] = raise<Type>(of_words[i], word);
  }
  Values<Type> largest;
#pragma unroll
  for (int i = 0; i < Values<Type>::kWords; ++i) {
    if constexpr (Type == DType::float32) {
      largest.words[i] = of_words[i];
    } else {
      const u32 even = of_words[2 * i];
      const u32 odd = of_words[2 * i + 1];
      largest.words[i] =
          raise<Type>(pick_bytes<0, 1, 4, 5>(even, odd), pick_bytes<2, 3, 6, 7>(even, odd));
    }
  }
  return largest;
}

/// The largest in one column of a matrix of magnitudes, which lies in shared memory.
template <DType Type, int Rows, int Vectors>
FP8RT_DEVICE float column_max(const Values<Type> (&matrix)[Rows][Vectors], u32 col) {
  constexpr u32 kPerWord = kVectorLength / Values<Type>::kWords;
  u32 largest = 0;
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    largest = raise<Type>(largest,
                          matrix[row][col / kVectorLength].words[col % kVectorLength / kPerWord]);
  }
  return widen<Type>(largest >> col % kPerWord * 16);
}

/// The codes of a vector whose scaled values are `scaled(0)`, `scaled(1)` and so on.
template <DType Format, class Scaled>
FP8RT_DEVICE Vector<1> round_vector(Scaled scaled) {
  Vector<1> codes{};
#pragma unroll
  for (int i = 0; i < kVectorLength; i += 2) {
    codes.insert(i, round_pair<Format>(scaled(i), scaled(i + 1)));
  }
  return codes;
}

/// The codes of vectors that share a multiplier.
template <DType Type, DType Format, int Count>
FP8RT_DEVICE void encode_vectors(const Values<Type> (&vectors)[Count], float multiplier,
                                 Vector<1> (&codes)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    codes[i] =
        round_vector<Format>([&](int at) { return value_of<Type>(vectors[i], at) * multiplier; });
  }
}

}  // namespace fp8rt::portable
