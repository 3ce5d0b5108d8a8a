#include "cpu/layout.hpp"

#include <cstdlib>

#include "cpu/simd/shuffle.hpp"
#include "cpu/simd/vector.hpp"

namespace fp8rt::cpu {
namespace {

/// How much of a strided row is converted at a time.
constexpr i64 kPiece = 256;

using U8x16 [[gnu::vector_size(16)]] = u8;
using U16x8 [[gnu::vector_size(16)]] = u16;
using U32x4 [[gnu::vector_size(16)]] = u32;

/// Moves elements of the size of a vector's lanes, whatever they mean.
template <class Vector>
struct Copier {
  static constexpr i64 kSize = sizeof(Vector{}[0]);
  static constexpr int kRounds = std::countr_zero(u64{16 / kSize});
  static constexpr i64 kSide = 16 / kSize;

  static void copy_each(const Matrix& from, const Matrix& to) {
    if (from.empty()) return;
    const i64 cols = from.cols;
    const i64 from_step = from.col_stride * kSize;
    const i64 to_step = to.col_stride * kSize;
    for (i64 row = 0; row < from.rows; ++row) {
      const u8* source = pointer<const u8>(from.at(row, 0));
      u8* target = pointer<u8>(to.at(row, 0));
      for (i64 col = 0; col < cols; ++col) {
        std::memcpy(target + col * to_step, source + col * from_step, kSize);
      }
    }
  }

  /// Interleaving the upper rows with the lower ones, log2(kSide) times, transposes a square.
  FP8RT_INLINE static void transpose_square(const u8* from, i64 from_pitch, u8* to, i64 to_pitch) {
    std::array<Vector, kSide> rows;
#pragma GCC unroll 16
    for (i64 i = 0; i < kSide; ++i) rows[i] = simd::load<Vector>(from + i * from_pitch);
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      const std::array<Vector, kSide> before = rows;
#pragma GCC unroll 8
      for (i64 i = 0; i < kSide / 2; ++i) {
        rows[2 * i] = simd::zip_low(before[i], before[i + kSide / 2]);
        rows[2 * i + 1] = simd::zip_high(before[i], before[i + kSide / 2]);
      }
    }
#pragma GCC unroll 16
    for (i64 i = 0; i < kSide; ++i) simd::store(to + i * to_pitch, rows[i]);
  }

  /// `from` has contiguous columns, and `to` contiguous rows.
  static void transpose(const Matrix& from, const Matrix& to) {
    const i64 rows = from.rows / kSide * kSide;
    const i64 cols = from.cols / kSide * kSide;
    const i64 from_pitch = from.col_stride * kSize;
    const i64 to_pitch = to.row_stride * kSize;
    const u8* source = pointer<const u8>(from.address);
    u8* target = pointer<u8>(to.address);
    for (i64 row = 0; row < rows; row += kSide) {
      for (i64 col = 0; col < cols; col += kSide) {
        transpose_square(source + col * from_pitch + row * kSize, from_pitch,
                         target + row * to_pitch + col * kSize, to_pitch);
      }
    }
    copy_each(from.col_range(cols, from.cols - cols), to.col_range(cols, from.cols - cols));
    copy_each(from.col_range(0, cols).row_range(rows, from.rows - rows),
              to.col_range(0, cols).row_range(rows, from.rows - rows));
  }

  static void copy(const Matrix& from, const Matrix& to) {
    if (from.col_stride == 1 && to.col_stride == 1) {
      for (i64 row = 0; row < from.rows; ++row) {
        std::memcpy(pointer<void>(to.at(row, 0)), pointer<const void>(from.at(row, 0)),
                    static_cast<size_t>(from.cols * kSize));
      }
    } else if (from.row_stride == 1 && to.col_stride == 1) {
      transpose(from, to);
    } else {
      copy_each(from, to);
    }
  }
};

}  // namespace

bool prefers_transpose(const Matrix& matrix) {
  if (matrix.rows <= 1 || matrix.cols <= 1) return matrix.rows > matrix.cols;
  if (matrix.col_stride == 1 || matrix.row_stride == 1) return matrix.col_stride != 1;
  return std::abs(matrix.row_stride) < std::abs(matrix.col_stride);
}

void copy_elements(const Matrix& from, const Matrix& to) {
  if (from.empty()) return;
  const bool flip = prefers_transpose(to);
  const Matrix source = flip ? from.transposed() : from;
  const Matrix target = flip ? to.transposed() : to;
  switch (size_of(from.dtype)) {
    case 1:
      Copier<U8x16>::copy(source, target);
      break;
    case 2:
      Copier<U16x8>::copy(source, target);
      break;
    default:
      Copier<U32x4>::copy(source, target);
  }
}

Matrix with_contiguous_rows(const Matrix& matrix, void* buffer) {
  if (matrix.has_contiguous_rows()) return matrix;
  const Matrix copy = Matrix::dense(address_of(buffer), matrix.dtype, matrix.rows, matrix.cols);
  copy_elements(matrix, copy);
  return copy;
}

void read_row(const Kernels& kernels, const Matrix& row, float* values) {
  if (row.dtype == DType::e8m0) {
    for (i64 col = 0; col < row.cols; ++col) values[col] = value_at(row, 0, col);
    return;
  }
  std::array<float, kPiece> buffer;
  for (i64 col = 0; col < row.cols; col += kPiece) {
    const Matrix piece = row.col_range(col, std::min(kPiece, row.cols - col));
    const Address first = with_contiguous_rows(piece, buffer.data()).address;
    kernels.real(row.dtype).widen(pointer<const void>(first), piece.cols, values + col);
  }
}

void write_row(const Kernels& kernels, const float* values, const Matrix& row) {
  const auto narrow = kernels.real(row.dtype).narrow;
  if (row.has_contiguous_rows()) {
    narrow(values, row.cols, pointer<void>(row.address));
    return;
  }
  std::array<float, kPiece> buffer;
  for (i64 col = 0; col < row.cols; col += kPiece) {
    const Matrix piece = row.col_range(col, std::min(kPiece, row.cols - col));
    narrow(values + col, piece.cols, buffer.data());
    copy_elements(Matrix::dense(address_of(buffer.data()), row.dtype, 1, piece.cols), piece);
  }
}

}  // namespace fp8rt::cpu
