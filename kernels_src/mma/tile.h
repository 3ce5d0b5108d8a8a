// The compile-time shape of the matmul that warps compute with their own matrix instructions:
// mma.sync, MFMA or WMMA. The host and the kernel both read it from here.
//
// The kernel computes out[i, j] = sum over k of lhs[i, k] * rhs[j, k].
#pragma once

#include "common/types.h"

namespace fp8rt::mma {

/// What the matrix instruction takes.
enum class Instruction : i32 { fp8, fp16 };

/// Who turns codes into float16 values, which is exact.
enum class Widening : i32 {
  none,
  /// Once, on their way to shared memory. That is the least work.
  block,
  /// Each warp, as it reads them. Stages are half as large, and are filled in the background.
  warp,
};

enum class Sums : i32 {
  /// In the instruction's accumulator for all of K.
  direct,
  /// Added to float32 totals after every step along K.
  promoted,
  /// Promoted, and scaled on the way.
  scaled,
  /// With MXFP8's scales: by the instruction where it takes them, and then promoted. Otherwise each
  /// block of 32 is promoted, and scaled on the way.
  mx,
};

/// What one thread copies at once, and what shared memory is swizzled in.
constexpr int kChunkBytes = 16;
/// Floats after each row of a strip, which put the rows that a warp writes in different banks.
constexpr int kStripPadding = 8;

/// A team of warps shares a tile, each warp holding a rectangle of square fragments. A block has
/// `split` teams, which take the steps along K in turn. All sizes but `stages` are powers of two.
struct Tile {
  int rows;
  int cols;
  int k;
  int warps_down;
  int warps_across;
  int split;
  int stages;
  Widening widening;
  Sums sums;
  int side;  ///< Of a fragment.
  int warp_size;

  constexpr int warp_rows() const { return rows / warps_down; }
  constexpr int warp_cols() const { return cols / warps_across; }
  constexpr int team_threads() const { return warps_down * warps_across * warp_size; }
  constexpr int warps() const { return warps_down * warps_across * split; }
  constexpr int threads() const { return warps() * warp_size; }

  constexpr int row_bytes() const { return widening == Widening::block ? 2 * k : k; }
  constexpr bool scales_along_k() const { return sums == Sums::scaled || sums == Sums::mx; }
  /// A row's scales are a float32, or up to four bytes.
  constexpr int stage_bytes() const {
    return (rows + cols) * (row_bytes() + (scales_along_k() ? 4 : 0));
  }

  /// A finished tile leaves in strips, each with one row of fragments from every warp.
  constexpr int strip_rows() const { return warps_down * side; }

  /// The strip, with a scale and a bias for each row and column, takes the place of the stages.
  constexpr int shared_bytes() const {
    const int summing = split * stages * stage_bytes();
    const int storing = (split * strip_rows() * (cols + kStripPadding) + 2 * (rows + cols)) * 4;
    return summing > storing ? summing : storing;
  }
};

}  // namespace fp8rt::mma
