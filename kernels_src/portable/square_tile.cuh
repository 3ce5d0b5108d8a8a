// A block's square tile: where its threads' vectors lie, the amaxes of its rows and columns, and
// the way out through shared memory for a tile of bytes.
#pragma once

#include "portable/fragment.cuh"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

/// Each thread holds a fragment of kVectorLength by kVectorLength elements.
constexpr int kFragments = kTileSide / kVectorLength;
static_assert(kFragments * kFragments == kThreads && 2 * kTileSide == kThreads);

template <int Size>
FP8RT_DEVICE Vector<Size> column_of(const Fragment<Size>& fragment, int col) {
  Vector<Size> column{};
#pragma unroll
  for (int row = 0; row < kVectorLength; ++row) column.insert(row, fragment[row].element(col));
  return column;
}

/// Of this thread's fragment, within the tile.
FP8RT_DEVICE int fragment_row() { return threadIdx.x / kFragments * kVectorLength; }
FP8RT_DEVICE int fragment_col() { return threadIdx.x % kFragments * kVectorLength; }

FP8RT_DEVICE Place place_in_tile(const Tile& tile) {
  return {tile.down * kTileSide + fragment_row(), tile.across * kTileSide + fragment_col(), 1, 0};
}

/// Each thread also looks after one line of the tile: first the rows, then the columns.
struct Line {
  bool is_column;
  i64 row;  ///< Of its first element, in the matrix.
  i64 col;

  FP8RT_DEVICE explicit Line(const Tile& tile)
      : is_column(threadIdx.x >= kTileSide),
        row(tile.down * kTileSide + (is_column ? 0 : threadIdx.x)),
        col(tile.across * kTileSide + (is_column ? threadIdx.x - kTileSide : 0)) {}

  /// Whether blocks of this shape are made of lines like this one. Squares are made of rows.
  FP8RT_DEVICE bool lies_along(BlockShape block) const { return is_column == (block.across == 1); }
};

/// The amax of this thread's line. The block passes a barrier between two calls.
template <DType Type>
FP8RT_DEVICE float line_amax(const Fragment<size_of(Type)>& fragment) {
  // The padding spreads the writes over the banks.
  alignas(kAccessBytes) __shared__ float parts[kFragments][2 * kTileSide + 4];
  const Values<Type> of_columns = amax_down<Type>(fragment);
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    parts[fragment_col() / kVectorLength][fragment_row() + i] = amax_of<Type>(&fragment[i]);
    parts[fragment_row() / kVectorLength][kTileSide + fragment_col() + i] =
        value_of<Type>(of_columns, i);
  }
  sync_block();
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kFragments; ++i) amax = fmaxf(amax, parts[i][threadIdx.x]);
  return amax;
}

/// Lives in shared memory, where it turns fragments into whole, aligned lines of an output.
class SharedTile {
 public:
  FP8RT_DEVICE void put(const Fragment<1>& fragment) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) piece(fragment_row() + i, fragment_col()) = fragment[i];
  }

  FP8RT_DEVICE void put_transposed(const Fragment<1>& fragment) {
    Fragment<1> columns;
    transpose(fragment, columns);
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) piece(fragment_col() + i, fragment_row()) = columns[i];
  }

  /// Writes it to that tile of `out`, between two barriers.
  FP8RT_DEVICE void store(const View& out, const Tile& tile) const {
    sync_block();
    const int height = min(out.rows - tile.down * kTileSide, i64{kTileSide});
    const int width = min(out.cols - tile.across * kTileSide, i64{kTileSide});
    const Address corner = out.at<1>(tile.down * kTileSide, tile.across * kTileSide);
    for (int row = threadIdx.x / kLanes; row < height; row += kThreads / kLanes) {
      store_row(&pieces_[start_of(row)], corner + row * out.row_stride, out.col_stride, width);
    }
    sync_block();
  }

 private:
  static constexpr int kLanes = kTileSide / kAccessBytes;  ///< Threads to a row.

  /// A piece of padding after each fragment's rows keeps transposed `put`s in different banks.
  static constexpr int start_of(int row) { return row * kFragments + row / kVectorLength; }

  FP8RT_DEVICE Piece& piece(int row, int col) {
    return pieces_[start_of(row) + col / kVectorLength];
  }

  /// Whole vectors where the output is aligned for them, and single bytes before and after.
  static FP8RT_DEVICE void store_row(const Piece* row, Address to, i64 stride, int width) {
    const int lane = threadIdx.x % kLanes;
    const int head = stride == 1 ? min(static_cast<int>(-to % kAccessBytes), width) : width;
    const int tail = width - (width - head) % kAccessBytes;
    if (const u32 col = head + lane * kAccessBytes; col < tail) {
      Window<Bytes16> window{};
      window.load(row + col / sizeof(Piece), col % sizeof(Piece));
      global<Bytes16>(to + col) = window.vector(col % sizeof(Piece));
    }
#pragma unroll 1
    for (int i = lane; i < head + width - tail; i += kLanes) {
      const int col = i < head ? i : i - head + tail;
      global<u8>(to + col * stride) = reinterpret_cast<const u8*>(row)[col];
    }
  }

  Piece pieces_[kTileSide * kFragments + kFragments];
};

}  // namespace fp8rt::portable
