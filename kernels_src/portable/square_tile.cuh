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

/// Calls `work(i, address)` for each of `Count` vectors from `place` down that lie in a view, whose
/// rows are whole, aligned vectors.
template <int Size, int Count, class Work>
FP8RT_DEVICE void for_each_vector(const View& view, const Place& place, Work work) {
  Address address = view.address + (place.row * view.row_stride + place.col) * Size;
  const int rows = place.col < view.cols ? min(view.rows - place.row, i64{Count}) : 0;
#pragma unroll
  for (int i = 0; i < Count; ++i, address += view.row_stride * Size) {
    if (i < rows) work(i, address);
  }
}

/// The same vectors, with zeros for those outside.
template <class R, int Count>
FP8RT_DEVICE void load_down(R (&vectors)[Count], const View& view, const Place& place) {
#pragma unroll
  for (int i = 0; i < Count; ++i) vectors[i] = R{};
  for_each_vector<R::kSize, Count>(
      view, place, [&](int i, Address address) { vectors[i] = global<R>(address); });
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

/// The amax of this thread's line, if it is of a kind that is asked for. The block passes a barrier
/// between two calls.
template <DType Type>
FP8RT_DEVICE float line_amax(const Fragment<size_of(Type)>& fragment, bool of_rows = true,
                             bool of_columns = true) {
  // The padding spreads the writes over the banks.
  __shared__ Values<Type> parts[kFragments][2 * kFragments + 1];
  const int down = fragment_row() / kVectorLength;
  const int across = fragment_col() / kVectorLength;
  if (of_rows) parts[across][down] = amax_across<Type>(fragment);
  if (of_columns) parts[down][kFragments + across] = amax_down<Type>(fragment);
  sync_block();
  return (threadIdx.x < kTileSide ? of_rows : of_columns) ? column_max<Type>(parts, threadIdx.x)
                                                          : 0;
}

/// Lives in shared memory, where it turns fragments into whole, aligned lines of an output.
class SharedTile {
 public:
  FP8RT_DEVICE void put(const Fragment<1>& fragment) {
    put_at(fragment, fragment_row(), fragment_col());
  }

  FP8RT_DEVICE void put_transposed(const Fragment<1>& fragment) {
    Fragment<1> columns;
    transpose(fragment, columns);
    put_at(columns, fragment_col(), fragment_row());
  }

  /// Writes it to that tile of `out`, between two barriers.
  FP8RT_DEVICE void store(const View& out, const Tile& tile) const {
    sync_block();
    const int height = min(out.rows - tile.down * kTileSide, i64{kTileSide});
    const int width = min(out.cols - tile.across * kTileSide, i64{kTileSide});
    const Address corner = out.at<1>(tile.down * kTileSide, tile.across * kTileSide);
    if (height == kTileSide && width == kTileSide && out.col_stride == 1 &&
        (corner | out.row_stride) % kAccessBytes == 0) {
      store_whole(corner, out.row_stride);
    } else {
      for (int row = threadIdx.x / kLanes; row < height; row += kRowsAtOnce) {
        store_row(&pieces_[start_of(row)], corner + row * out.row_stride, out.col_stride, width);
      }
    }
    sync_block();
  }

 private:
  static constexpr int kLanes = kTileSide / kAccessBytes;  ///< Threads to a row.
  static constexpr int kRowsAtOnce = kThreads / kLanes;

  /// A piece of padding after each fragment's rows keeps transposed `put`s in different banks.
  static constexpr int start_of(int row) { return row * kFragments + row / kVectorLength; }

  FP8RT_DEVICE void put_at(const Fragment<1>& fragment, int row, int col) {
    Piece* first = pieces_ + start_of(row) + col / kVectorLength;
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) first[start_of(i)] = fragment[i];
  }

  FP8RT_DEVICE void store_whole(Address corner, i64 row_stride) const {
    const int row = threadIdx.x / kLanes;
    const int lane = threadIdx.x % kLanes;
    const Piece* from = pieces_ + start_of(row) + 2 * lane;
    Address to = corner + row * row_stride + lane * kAccessBytes;
#pragma unroll
    for (int i = 0; i < kTileSide / kRowsAtOnce; ++i) {
      global<Bytes16>(to) = {
          {from[0].words[0], from[0].words[1], from[1].words[0], from[1].words[1]}};
      from += start_of(kRowsAtOnce);
      to += kRowsAtOnce * row_stride;
    }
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
