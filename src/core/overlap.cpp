#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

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
         static_cast<u64>(size_of(matrix.dtype));
}

bool apart_modulo(const Matrix& left, const Matrix& right, u64 period) {
  if (period == 0) return false;
  const u64 gap = (right.extent().first % period + period - left.extent().first % period) % period;
  return gap >= width_modulo(left, period) && period - gap >= width_modulo(right, period);
}

}  // namespace

bool overlaps_itself(const Matrix& matrix) {
  if (matrix.empty()) return false;
  const i64 down = std::abs(matrix.row_stride);
  const i64 across = std::abs(matrix.col_stride);
  if ((down == 0 && matrix.rows > 1) || (across == 0 && matrix.cols > 1)) return true;
  if (matrix.rows == 1 || matrix.cols == 1 || down >= across * matrix.cols) return false;
  const i64 common = std::gcd(down, across);
  return across / common < matrix.rows && down / common < matrix.cols;
}

bool may_overlap(const Matrix& left, const Matrix& right) {
  if (left.empty() || right.empty()) return false;
  if (!left.extent().meets(right.extent())) return false;
  const std::array periods{step_bytes(left, left.row_stride), step_bytes(left, left.col_stride),
                           step_bytes(right, right.row_stride),
                           step_bytes(right, right.col_stride)};
  return std::ranges::none_of(periods,
                              [&](u64 period) { return apart_modulo(left, right, period); });
}

}  // namespace fp8rt
