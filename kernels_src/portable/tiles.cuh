// A block's square tile: where its threads' runs lie, the amaxes of its rows and columns, and the
// way out through shared memory for a tile of bytes.
#pragma once

#include "portable/cells.cuh"
#include "portable/patch.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

/// Each thread holds a patch of kRunLength by kRunLength elements.
constexpr int kPatches = kTile / kRunLength;
static_assert(kPatches * kPatches == kThreads && 2 * kTile == kThreads);

template <int Size>
FP8RT_DEVICE Run<Size> column_of(const Patch<Size>& patch, int col) {
  Run<Size> column{};
#pragma unroll
  for (int row = 0; row < kRunLength; ++row) column.insert(row, patch[row].element(col));
  return column;
}

/// Of this thread's patch, within the tile.
FP8RT_DEVICE int patch_row() { return threadIdx.x / kPatches * kRunLength; }
FP8RT_DEVICE int patch_col() { return threadIdx.x % kPatches * kRunLength; }

FP8RT_DEVICE Place place_in_tile(const Cell& cell) {
  return {cell.down * kTile + patch_row(), cell.across * kTile + patch_col(), 1, 0};
}

/// Each thread also looks after one line of the tile: first the rows, then the columns.
struct Line {
  bool is_column;
  i64 row;  ///< Of its first element, in the matrix.
  i64 col;

  FP8RT_DEVICE explicit Line(const Cell& cell)
      : is_column(threadIdx.x >= kTile),
        row(cell.down * kTile + (is_column ? 0 : threadIdx.x)),
        col(cell.across * kTile + (is_column ? threadIdx.x - kTile : 0)) {}

  /// Whether blocks of this shape are made of lines like this one. Squares are made of rows.
  FP8RT_DEVICE bool runs_along(BlockShape block) const { return is_column == (block.across == 1); }
};

/// The amax of this thread's line. The block passes a barrier between two calls.
template <DType Type>
FP8RT_DEVICE float line_amax(const Patch<size_of(Type)>& patch) {
  // The padding spreads the writes over the banks.
  alignas(kVectorBytes) __shared__ float parts[kPatches][2 * kTile + 4];
  const Values<Type> of_columns = amax_down<Type>(patch);
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    parts[patch_col() / kRunLength][patch_row() + i] = amax_of<Type>(&patch[i]);
    parts[patch_row() / kRunLength][kTile + patch_col() + i] = value_of<Type>(of_columns, i);
  }
  sync_block();
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kPatches; ++i) amax = fmaxf(amax, parts[i][threadIdx.x]);
  return amax;
}

/// Lives in shared memory, where it turns patches into whole, aligned lines of an output.
class ByteTile {
 public:
  FP8RT_DEVICE void put(const Patch<1>& patch) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) piece(patch_row() + i, patch_col()) = patch[i];
  }

  FP8RT_DEVICE void put_transposed(const Patch<1>& patch) {
    Patch<1> columns;
    transpose(patch, columns);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) piece(patch_col() + i, patch_row()) = columns[i];
  }

  /// Writes the tile to that cell of `out`, between two barriers.
  FP8RT_DEVICE void store(const View& out, const Cell& cell) const {
    sync_block();
    const int height = min(out.rows - cell.down * kTile, i64{kTile});
    const int width = min(out.cols - cell.across * kTile, i64{kTile});
    const Address corner = out.at<1>(cell.down * kTile, cell.across * kTile);
    for (int row = threadIdx.x / kLanes; row < height; row += kThreads / kLanes) {
      store_row(&pieces_[start_of(row)], corner + row * out.row_stride, out.col_stride, width);
    }
    sync_block();
  }

 private:
  static constexpr int kLanes = kTile / kVectorBytes;  ///< Threads to a row.

  /// A piece of padding after each patch's rows keeps transposed `put`s in different banks.
  static constexpr int start_of(int row) { return row * kPatches + row / kRunLength; }

  FP8RT_DEVICE Piece& piece(int row, int col) { return pieces_[start_of(row) + col / kRunLength]; }

  /// Whole vectors where the output is aligned for them, and single bytes before and after.
  static FP8RT_DEVICE void store_row(const Piece* row, Address to, i64 stride, int width) {
    const int lane = threadIdx.x % kLanes;
    const int head = stride == 1 ? min(static_cast<int>(-to % kVectorBytes), width) : width;
    const int tail = width - (width - head) % kVectorBytes;
    if (const u32 col = head + lane * kVectorBytes; col < tail) {
      Window<Vector> window{};
      window.load(row + col / sizeof(Piece), col % sizeof(Piece));
      global<Vector>(to + col) = window.run(col % sizeof(Piece));
    }
#pragma unroll 1
    for (int i = lane; i < head + width - tail; i += kLanes) {
      const int col = i < head ? i : i - head + tail;
      global<u8>(to + col * stride) = reinterpret_cast<const u8*>(row)[col];
    }
  }

  Piece pieces_[kTile * kPatches + kPatches];
};

}  // namespace fp8rt::portable
