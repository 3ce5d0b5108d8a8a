// Reading and rearranging strided matrices, on the calling thread.
#pragma once

#include "core/matrix.hpp"
#include "cpu/host.hpp"
#include "cpu/kernels.hpp"

namespace fp8rt::cpu {

inline float& float_at(const Matrix& matrix, i64 row, i64 col) {
  return *pointer<float>(matrix.at(row, col));
}

/// An element of a float32 or e8m0 matrix.
inline float value_at(const Matrix& scales, i64 row, i64 col) {
  if (scales.dtype == DType::e8m0) return e8m0_value(*pointer<u8>(scales.at(row, col)));
  return float_at(scales, row, col);
}

/// Whether neighbours in a column lie closer than neighbours in a row, so that the transpose is the
/// faster one to walk.
bool prefers_transpose(const Matrix& matrix);

/// Copies between matrices of one shape and element size, which should fit in the cache.
void copy_elements(const Matrix& from, const Matrix& to);

/// `matrix` itself if its rows are contiguous, and otherwise a dense copy of it in `buffer`.
Matrix with_contiguous_rows(const Matrix& matrix, void* buffer);

/// Convert between float32 values and one row of float32, float16 or bfloat16, of any stride.
/// e8m0 can be read too.
void read_row(const Kernels& kernels, const Matrix& row, float* values);
void write_row(const Kernels& kernels, const float* values, const Matrix& row);

/// Asks the cache for `bytes` at `address`, which need not be mapped.
inline void prefetch(Address address, i64 bytes) {
  for (i64 offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(pointer<const void>(address + static_cast<u64>(offset)), 0, 2);
  }
}

}  // namespace fp8rt::cpu
