// The tiles of a stack or of ragged groups, each of which has the rows of one slot.
#pragma once

#include "portable/ragged.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

struct SlotTile {
  Slot slot;
  i64 col;
  int width;

  /// Of the element in one of its rows, and in a column of the whole view.
  template <int Size>
  FP8RT_DEVICE Address at(const SlotView& view, u32 row, u64 column) const {
    // Unsigned factors spare a product an instruction.
    const auto times = [](u32 index, u64 stride) { return index * stride; };
    return view.address +
           Size * (times(slot.group, view.group_stride) + times(slot.number, view.slot_stride) +
                   times(slot.rows.first, view.first_row_stride) + times(row, view.row_stride) +
                   column * view.col_stride);
  }
};

/// Calls `begin(slot)` for each of this block's slots, and then `work(tile)` for its tiles of that
/// slot, in a matrix of so many columns.
template <class Begin, class Work>
FP8RT_DEVICE void for_each_slot_tile(const SlotTiling& tiling, i64 cols, Begin begin, Work work) {
  for_each_tile(tiling.blocks, [&](const Tile& block) {
    const u32 band = static_cast<u32>(block.down) / tiling.slots;
    const u32 index = static_cast<u32>(block.down) % tiling.slots;
    Slot slot;
    if (tiling.table != 0) {
      slot = (&global<Slot>(tiling.table))[index];
      if (slot.group < 0) return;
    } else {
      slot.group = index / tiling.slots_of_matrix;
      slot.number = index % tiling.slots_of_matrix;
      slot.rows.first = slot.number * kTileSide;
      slot.rows.count = min(tiling.rows_of_matrix - slot.rows.first, kTileSide);
    }
    begin(slot);
    const i64 step = tiling.blocks.across * kTileSide;
    i64 col = band * tiling.depth * step + block.across * kTileSide;
    // Rows without columns still have scales.
#pragma unroll 1
    for (u32 i = 0; i < tiling.depth && (col < cols || col == 0); ++i, col += step) {
      FP8RT_INLINED work(SlotTile{slot, col, static_cast<int>(min(cols - col, i64{kTileSide}))});
    }
  });
}

/// Lives in shared memory, and tells where each row of a slot is read from.
struct alignas(kAccessBytes) SlotRows {
  i32 sources[kTileSide];    ///< -1 past the slot's rows.
  float weights[kTileSide];  ///< 0 past the slot's rows.

  /// Rows are their tokens' if `gathers`. It comes between two barriers, of which it makes the
  /// second.
  FP8RT_DEVICE void find(const RowRange& range, const Routes& routes, bool gathers,
                         const RealView& of_pairs = {}) {
    if (const int row = threadIdx.x; row < kTileSide) {
      i32 source = -1;
      float weight = 0;
      if (row < range.count) {
        source = range.first + row;
        weight = 1;
      }
      if (row < range.count && routes.pairs != 0) {
        const u32 pair = entry_of(routes.pairs, source);
        const u32 token = pair / routes.top_k;
        weight = weight_of(of_pairs, token, pair - token * routes.top_k);
        if (gathers) source = token;
      }
      sources[row] = source;
      weights[row] = weight;
    }
    sync_block();
  }

  /// The vectors of the thread's fragment, from the `first` on.
  template <class R, int Count>
  FP8RT_DEVICE void load(R (&vectors)[Count], const View& view, bool is_aligned,
                         const SlotTile& tile, int first = 0) const {
    i32 own[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) own[i] = sources[fragment_row() + first + i];
    gather_vectors(vectors, view, is_aligned, tile.col + fragment_col(),
                   [&](int i) { return own[i]; });
  }

  /// Each thread asks for one cache line of the tile that begins at `first_col`.
  template <int Size>
  FP8RT_DEVICE void prefetch_tile(const View& view, i64 first_col) const {
    constexpr int kElementsOfLine = 128 / Size;
    const i32 row = sources[threadIdx.x / 2];
#pragma unroll
    for (int first = 0; first < kTileSide; first += 2 * kElementsOfLine) {
      const i64 col = first_col + first + threadIdx.x % 2 * kElementsOfLine;
      if (row >= 0 && col < view.cols) prefetch(view.at<Size>(static_cast<u32>(row), col));
    }
  }
};

}  // namespace fp8rt::portable
