#include "core/matrix.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/text.hpp"

namespace fp8rt {
namespace {

u64 step_bytes(const Matrix& matrix, i64 stride) {
  return static_cast<u64>(std::abs(stride) * size_of(matrix.dtype));
}

/// How many bytes the matrix covers when addresses are taken modulo `period`.
u64 width_modulo(const Matrix& matrix, u64 period) {
  const auto reach = [&](i64 count, i64 stride) {
    const u64 step = step_bytes(matrix, stride);
    return step % period == 0 ? 0 : step * static_cast<u64>(count - 1);
  };
  return reach(matrix.rows, matrix.row_stride) + reach(matrix.cols, matrix.col_stride) +
         reach(matrix.matrices, matrix.matrix_stride) + static_cast<u64>(size_of(matrix.dtype));
}

bool apart_modulo(const Matrix& left, const Matrix& right, u64 period) {
  if (period == 0) return false;
  const u64 gap = (right.extent().first % period + period - left.extent().first % period) % period;
  return gap >= width_modulo(left, period) && period - gap >= width_modulo(right, period);
}

/// Whether each dimension steps over all that those with shorter strides cover.
bool dimensions_nest(const Matrix& stack) {
  std::array dimensions{std::pair(std::abs(stack.matrix_stride), stack.matrices),
                        std::pair(std::abs(stack.row_stride), stack.rows),
                        std::pair(std::abs(stack.col_stride), stack.cols)};
  std::ranges::sort(dimensions);
  i64 reach = 0;
  for (const auto& [stride, count] : dimensions) {
    if (count > 1 && stride <= reach) return false;
    reach += stride * (count - 1);
  }
  return true;
}

i64 span_of_one(const Matrix& matrix) {
  return std::max(matrix.rows * matrix.row_stride, matrix.cols * matrix.col_stride);
}

Matrix laid_out_scales(i64 rows, i64 cols, Block block) {
  const i64 down = block.count_down(rows);
  const i64 across = block.count_across(cols);
  // A matmul reads a word of a row's e8m0 scales at once, but the float32 ones of many rows.
  if (block == kMxBlock) return {0, DType::e8m0, down, across, round_up(across, 4), 1};
  if (block.is_mx()) return {0, DType::e8m0, down, across, 1, round_up(down, 4)};
  return block.down == 1 && block.across > 1
             ? Matrix::dense(0, DType::float32, across, down).transposed()
             : Matrix::dense(0, DType::float32, down, across);
}

}  // namespace

Matrix Matrix::stacked(i64 count) const {
  Matrix stack = *this;
  stack.matrices = count;
  stack.matrix_stride = count > 1 ? span_of_one(*this) : 0;
  return stack;
}

std::optional<Matrix> Matrix::folded() const {
  if (!is_stack()) return *this;
  if (rows > 1 && !empty() && matrix_stride != rows * row_stride) return std::nullopt;
  return Matrix{address,   dtype, matrices * rows, cols, rows == 1 ? matrix_stride : row_stride,
                col_stride};
}

Extent Matrix::extent() const {
  if (empty()) return {address, address};
  const Address first = at(row_stride < 0 ? rows - 1 : 0, col_stride < 0 ? cols - 1 : 0);
  const Address last = at(row_stride < 0 ? 0 : rows - 1, col_stride < 0 ? 0 : cols - 1);
  const auto further = static_cast<u64>((matrices - 1) * matrix_stride * size_of(dtype));
  return {first + (matrix_stride < 0 ? further : 0),
          last + (matrix_stride < 0 ? 0 : further) + static_cast<u64>(size_of(dtype))};
}

Matrix padded_matrix(DType dtype, i64 rows, i64 cols) {
  // TMA needs 16 bytes. Whole cache lines keep a tile's row from straddling two, and are worth
  // their padding once rows are long.
  const i64 row_bytes = cols * size_of(dtype);
  const i64 pitch = round_up(row_bytes, row_bytes >= 512 ? 128 : 16);
  return {0, dtype, rows, cols, pitch / size_of(dtype), 1};
}

u64 allocation_bytes(const Matrix& matrix) {
  if (matrix.empty()) return 0;
  const i64 elements = (matrix.matrices - 1) * matrix.matrix_stride + span_of_one(matrix);
  return static_cast<u64>(elements * size_of(matrix.dtype));
}

Quantized padded_quantized(DType format, i64 rows, i64 cols, Block block) {
  return {padded_matrix(format, rows, cols), laid_out_scales(rows, cols, block), block};
}

Quantized with_scale_groups(Quantized layout, i64 groups) {
  const Matrix& scales = layout.scales;
  layout.scales = layout.block == kRowBlock
                      ? Matrix::dense(0, scales.dtype, groups, scales.rows).transposed()
                      : Matrix::dense(0, scales.dtype, groups, scales.cols);
  return layout;
}

void append(std::string& text, const Matrix& matrix) {
  if (matrix.is_stack()) text += concat(matrix.matrices, 'x');
  text += concat(matrix.rows, 'x', matrix.cols);
}

void append(std::string& text, Block block) {
  if (block.is_tensor()) {
    text += "tensor";
  } else if (block.across == Block::kWhole) {
    text += "row";
  } else if (block.down == Block::kWhole) {
    text += "column";
  } else {
    text += concat(block.down, 'x', block.across);
  }
}

bool overlaps_itself(const Matrix& matrix) {
  if (matrix.empty()) return false;
  if (matrix.broadcasts()) return true;
  if (matrix.is_stack()) return !dimensions_nest(matrix);
  const i64 down = std::abs(matrix.row_stride);
  const i64 across = std::abs(matrix.col_stride);
  if (matrix.rows == 1 || matrix.cols == 1 || down >= across * matrix.cols) return false;
  const i64 common = std::gcd(down, across);
  return across / common < matrix.rows && down / common < matrix.cols;
}

bool may_overlap(const Matrix& left, const Matrix& right) {
  if (left.empty() || right.empty()) return false;
  if (!left.extent().meets(right.extent())) return false;
  const std::array periods{
      step_bytes(left, left.row_stride),    step_bytes(left, left.col_stride),
      step_bytes(right, right.row_stride),  step_bytes(right, right.col_stride),
      step_bytes(left, left.matrix_stride), step_bytes(right, right.matrix_stride)};
  return std::ranges::none_of(periods,
                              [&](u64 period) { return apart_modulo(left, right, period); });
}

}  // namespace fp8rt
