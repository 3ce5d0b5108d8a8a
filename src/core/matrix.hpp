// Matrices as plain values: what back ends see of a tensor. They own nothing.
#pragma once

#include <bit>
#include <optional>
#include <string>

#include "common/mx.h"
#include "common/types.h"

namespace fp8rt {

/// The bytes from `first` up to, and without, `end`.
struct Extent {
  Address first = 0;
  Address end = 0;

  bool meets(const Extent& other) const { return first < other.end && other.first < end; }
};

/// Strides count elements. They may be negative, or zero in a matrix that is only read. The stride
/// of a dimension of size 1 means nothing.
///
/// With several `matrices` it is a stack of that shape. Views and `extent` cover them all, and the
/// other members speak of the first.
struct Matrix {
  Address address = 0;
  DType dtype = DType::float32;
  i64 rows = 0;
  i64 cols = 0;
  i64 row_stride = 0;
  i64 col_stride = 0;
  i64 matrices = 1;
  i64 matrix_stride = 0;

  static Matrix dense(Address address, DType dtype, i64 rows, i64 cols) {
    return {address, dtype, rows, cols, cols, 1};
  }

  bool is_stack() const { return matrices > 1; }
  bool empty() const { return rows == 0 || cols == 0; }
  i64 elements() const { return rows * cols; }
  i64 pitch_bytes() const { return row_stride * size_of(dtype); }
  i64 matrix_bytes() const { return matrix_stride * size_of(dtype); }
  bool has_contiguous_rows() const { return col_stride == 1 || cols <= 1; }
  bool is_dense() const { return has_contiguous_rows() && (row_stride == cols || rows <= 1); }

  /// Whether a zero stride repeats an element.
  bool broadcasts() const {
    return !empty() && ((row_stride == 0 && rows > 1) || (col_stride == 0 && cols > 1) ||
                        (matrix_stride == 0 && is_stack()));
  }

  /// Whether rows are contiguous and each, in every matrix, starts at a multiple of `bytes`.
  bool has_aligned_rows(i64 bytes) const {
    return has_contiguous_rows() && address % static_cast<u64>(bytes) == 0 &&
           (rows <= 1 || pitch_bytes() % bytes == 0) && matrix_bytes() % bytes == 0;
  }

  Address at(i64 row, i64 col) const {
    return address + static_cast<u64>((row * row_stride + col * col_stride) * size_of(dtype));
  }

  Matrix transposed() const {
    return {address, dtype, cols, rows, col_stride, row_stride, matrices, matrix_stride};
  }

  Matrix row_range(i64 first, i64 count) const {
    return {at(first, 0), dtype, count, cols, row_stride, col_stride, matrices, matrix_stride};
  }

  Matrix col_range(i64 first, i64 count) const {
    return {at(0, first), dtype, rows, count, row_stride, col_stride, matrices, matrix_stride};
  }

  /// Of a stack. One matrix alone stands for any number of itself.
  Matrix matrix(i64 index) const { return matrix_range(index, 1); }

  Matrix matrix_range(i64 first, i64 count) const {
    const Address start = address + static_cast<u64>(first * matrix_stride * size_of(dtype));
    return {start, dtype, rows, cols, row_stride, col_stride, count, count > 1 ? matrix_stride : 0};
  }

  /// A stack of `count` of this matrix, each right after the last. Its strides are positive.
  Matrix stacked(i64 count) const;
  /// The rows of all a stack's matrices as one matrix, if one stride leads through them.
  std::optional<Matrix> folded() const;

  Extent extent() const;

  bool operator==(const Matrix&) const = default;
};

/// A row-major matrix at address 0, whose pitch is padded so that every kernel reads it in place.
Matrix padded_matrix(DType dtype, i64 rows, i64 cols);

/// The bytes to allocate for a matrix whose strides are positive.
u64 allocation_bytes(const Matrix& matrix);

/// Whether two elements share an address. Exact, but that a stack's dimensions must nest.
bool overlaps_itself(const Matrix& matrix);

/// False for separate memory, and for interleaved slices of one matrix. Stranger interleavings
/// count as overlapping.
bool may_overlap(const Matrix& left, const Matrix& right);

/// The rectangle that one scale covers: `down` rows by `across` columns, each a power of two or
/// kWhole.
struct Block {
  static constexpr int kWhole = 0;
  static constexpr int kLength = 128;  ///< Of the blockwise recipe.

  int down = kWhole;
  int across = kWhole;

  bool operator==(const Block&) const = default;
  bool is_tensor() const { return down == kWhole && across == kWhole; }
  bool is_mx() const { return down == kMxLength || across == kMxLength; }
  Block transposed() const { return {across, down}; }

  /// The block that holds a row or a column. A shift, since inner loops ask.
  static i64 index_of(i64 position, int length) {
    return length == kWhole ? 0 : position >> std::countr_zero(static_cast<u32>(length));
  }

  /// The shape of the scales. A whole dimension has one block even when it is empty.
  i64 count_down(i64 rows) const { return down == kWhole ? 1 : ceil_div(rows, down); }
  i64 count_across(i64 cols) const { return across == kWhole ? 1 : ceil_div(cols, across); }
};

constexpr Block kRowBlock{1, Block::kWhole};
constexpr Block kColumnBlock{Block::kWhole, 1};
constexpr Block kMxBlock{1, kMxLength};

/// The dtype of the scales that go with a block.
inline DType scale_dtype(Block block) { return block.is_mx() ? DType::e8m0 : DType::float32; }

inline float e8m0_value(u8 scale) { return std::bit_cast<float>(e8m0_bits(scale)); }

/// FP8 codes with their scales, [blocks down, blocks across]. In a stack each matrix has its own.
struct Quantized {
  Matrix codes;
  Matrix scales;
  Block block;

  Quantized transposed() const {
    return {codes.transposed(), scales.transposed(), block.transposed()};
  }

  /// `first` lies on a block's edge.
  Quantized row_range(i64 first, i64 count) const {
    const i64 first_block = Block::index_of(first, block.down);
    return {codes.row_range(first, count), scales.row_range(first_block, block.count_down(count)),
            block};
  }

  Quantized matrix(i64 index) const { return {codes.matrix(index), scales.matrix(index), block}; }
  Quantized stacked(i64 count) const {
    return {codes.stacked(count), scales.stacked(count), block};
  }

  /// How many scales each row or column has under row or column blocks: one, or in a padded
  /// transpose one for each group.
  i64 scale_groups() const {
    if (block == kRowBlock) return scales.cols;
    return block == kColumnBlock ? scales.rows : 1;
  }
};

/// Row-major codes and their scales, both at address 0, as kernels read them fastest.
Quantized padded_quantized(DType format, i64 rows, i64 cols, Block block);

/// Such a layout with row or column blocks, and a scale for each of `groups` in each of them.
Quantized with_scale_groups(Quantized layout, i64 groups);

/// Prints the shape, as "32x100" or for a stack "8x32x100".
void append(std::string& text, const Matrix& matrix);
void append(std::string& text, Block block);

}  // namespace fp8rt
