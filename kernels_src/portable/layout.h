// How the portable kernels see a matrix, and the two ways in which their blocks divide one.
#pragma once

#include "common/types.h"

namespace fp8rt::portable {

/// Strides count elements. A view of one column has a `col_stride` of 1.
struct View {
  Address address;
  i64 rows;
  i64 cols;
  i64 row_stride;
  i64 col_stride;

  constexpr bool contains(i64 row, i64 col) const { return row < rows && col < cols; }
  constexpr View transposed() const { return {address, cols, rows, col_stride, row_stride}; }

  template <int Size>
  constexpr Address at(i64 row, i64 col) const {
    return address + static_cast<u64>(row * row_stride + col * col_stride) * Size;
  }
};

/// The rectangle that one scale covers. Each side is a power of two, or kWhole.
struct BlockShape {
  i32 down;
  i32 across;
};

constexpr int kWhole = 0;
constexpr int kBlockLength = 128;  ///< Along K, in a matmul.

/// A vector is the consecutive elements of a row that one thread moves at once: this many, or
/// kAccessBytes' worth in a copy.
constexpr int kVectorLength = 8;
constexpr int kAccessBytes = 16;
constexpr int kThreads = 256;

/// A matrix cut into tiles, each of which is one block's work. A smaller grid takes them in turn.
struct Tiling {
  i64 down;
  i64 across;
};

/// Kernels named `tiles` have square tiles, in which each thread holds kVectorLength vectors, one
/// above the other. They can change a matrix's orientation, and reduce along both directions.
constexpr int kTileSide = 128;

/// Kernels named `rows` stream. A team of threads shares a segment of a row, in which each holds
/// kVectorsPerThread vectors, and a block's teams take consecutive rows.
struct Teams {
  Tiling tiles;
  i32 log2_size;

  constexpr int size() const { return 1 << log2_size; }
};

constexpr int kVectorsPerThread = 4;
constexpr int kLargestTeam = 1024;

}  // namespace fp8rt::portable
