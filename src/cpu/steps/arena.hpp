#pragma once

#include "core/backend.hpp"

namespace fp8rt::cpu {

/// Hands out a step's scratch. From address 0 it only measures.
class Arena {
 public:
  explicit Arena(Address start = 0) : next_(start) {}

  Address end() const { return next_; }

  Matrix take(DType dtype, i64 rows, i64 cols) {
    const Matrix matrix = Matrix::dense(next_, dtype, rows, cols);
    next_ += round_up(static_cast<u64>(matrix.elements() * size_of(dtype)), Backend::kAlignment);
    return matrix;
  }

  void give_values(Destination& result, const Matrix& like) {
    if (result.has_fp8() && !result.values) result.values = take(like.dtype, like.rows, like.cols);
  }

 private:
  Address next_;
};

}  // namespace fp8rt::cpu
