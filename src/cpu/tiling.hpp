// Cuts a matrix into tiles that fit in the cache, and shares them among threads.
#pragma once

#include <algorithm>
#include <string>

#include "core/matrix.hpp"
#include "core/text.hpp"
#include "cpu/pool.hpp"

namespace fp8rt::cpu {

/// A rectangle of a matrix.
struct Tile {
  i64 row = 0;
  i64 col = 0;
  i64 rows = 0;
  i64 cols = 0;

  Matrix of(const Matrix& matrix) const { return matrix.row_range(row, rows).col_range(col, cols); }

  /// The scales that cover this tile, which starts on a block's edge or lies within one block.
  Matrix of_scales(const Matrix& scales, Block block) const {
    const Tile blocks{Block::index_of(row, block.down), Block::index_of(col, block.across),
                      block.count_down(rows), block.count_across(cols)};
    return blocks.of(scales);
  }
};

struct Tiling {
  /// The side of a square tile, and the most rows of any tile of an element-wise step.
  static constexpr i64 kSide = Block::kLength;

  i64 rows = 0;
  i64 cols = 0;
  i64 tile_rows = 1;
  i64 tile_cols = 1;

  /// For whatever transposes, gathers, or has scales that change along a row. A square is no longer
  /// than a block.
  static Tiling squares(const Matrix& matrix, Block block = {}) {
    const i64 side = block.is_mx() ? kMxLength : kSide;
    return {matrix.rows, matrix.cols, side, side};
  }

  /// Long runs of consecutive elements, which the processor prefetches best.
  static Tiling strips(const Matrix& matrix, i64 most_cols) {
    const i64 width = std::clamp<i64>(matrix.cols, 1, most_cols);
    // A height that divides kSide never straddles a block.
    i64 height = kSide;
    while (height > 1 && height * width > kSide * kSide) height /= 2;
    return {matrix.rows, matrix.cols, height, width};
  }

  i64 count() const { return ceil_div(rows, tile_rows) * ceil_div(cols, tile_cols); }

  Tile operator[](i64 index) const {
    const i64 across = ceil_div(cols, tile_cols);
    const i64 row = index / across * tile_rows;
    const i64 col = index % across * tile_cols;
    return {row, col, std::min(tile_rows, rows - row), std::min(tile_cols, cols - col)};
  }

  /// Whether every block lies within one tile.
  bool holds(Block block) const {
    return (block.down == Block::kWhole ? rows <= tile_rows : tile_rows % block.down == 0) &&
           (block.across == Block::kWhole ? cols <= tile_cols : tile_cols % block.across == 0);
  }

  /// For a step that spends about half a cycle on an element.
  int workers(const Pool& pool) const {
    return pool.workers_for(static_cast<double>(rows * cols) / 2);
  }

  /// Calls `body(tile)` for each tile. A thread takes neighbours, so that it can prefetch them.
  template <class Body>
  void for_each(Pool& pool, const Body& body) const {
    constexpr i64 kTasksPerWorker = 16;
    const int threads = workers(pool);
    const i64 tiles = count();
    const i64 batch = std::max<i64>(1, tiles / (threads * kTasksPerWorker));
    pool.run(ceil_div(tiles, batch), threads, [&](i64 task, int /*worker*/) {
      const i64 end = std::min(tiles, (task + 1) * batch);
      for (i64 index = task * batch; index < end; ++index) body((*this)[index]);
    });
  }

  std::string explain(const Pool& pool) const {
    return concat("tile=", tile_rows, 'x', tile_cols, " threads=", workers(pool));
  }
};

}  // namespace fp8rt::cpu
