// The tiles of a stack or of ragged groups, each of which has the rows of one slot.
#pragma once

#include "portable/ragged.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

struct SlotTile {
  Slot slot;
  i64 col;
  int width;

  /// Its rows of a view, from column 0 on.
  template <int Size>
  FP8RT_DEVICE View part_of(const SlotView& view) const {
    const i64 offset = slot.group * view.group_stride + slot.number * view.slot_stride +
                       slot.rows.first * view.first_row_stride;
    return {view.address + offset * Size, slot.rows.count, col + width, view.row_stride,
            view.col_stride};
  }

  /// Of the thread's vector of that index, or -1 past the slot's rows.
  FP8RT_DEVICE i32 row_of(int vector) const {
    const int row = fragment_row() + vector;
    return row < slot.rows.count ? slot.rows.first + row : -1;
  }
};

/// Calls `work` for each of this block's tiles in a matrix of so many columns.
template <class Work>
FP8RT_DEVICE void for_each_slot_tile(const SlotTiling& tiling, i64 cols, Work work) {
  for_each_tile(tiling.tiles, [&](const Tile& tile) {
    const u32 band = static_cast<u32>(tile.down) / tiling.slots;
    const u32 index = static_cast<u32>(tile.down) % tiling.slots;
    Slot slot;
    if (tiling.table != 0) {
      slot = (&global<Slot>(tiling.table))[index];
    } else {
      slot.group = index / tiling.slots_of_matrix;
      slot.number = index % tiling.slots_of_matrix;
      slot.rows.first = slot.number * kTileSide;
      slot.rows.count = min(tiling.rows_of_matrix - slot.rows.first, kTileSide);
    }
    const i64 col = (band * tiling.tiles.across + tile.across) * kTileSide;
    // Rows without columns still have scales.
    if (slot.group >= 0 && (col < cols || col == 0)) {
      work(SlotTile{slot, col, static_cast<int>(min(cols - col, i64{kTileSide}))});
    }
  });
}

/// Loads the thread's fragment of a tile of x, whose rows are the tokens' if `routes` has pairs.
/// The block passes a barrier between two calls.
template <class R>
FP8RT_DEVICE void load_tile(R (&fragment)[kVectorLength], const SlotInput& input,
                            const SlotTile& tile) {
  alignas(kAccessBytes) __shared__ i32 tokens[kTileSide];
  const Routes& routes = input.routes;
  const RowRange& range = tile.slot.rows;
  if (routes.pairs != 0) {
    if (const int row = threadIdx.x; row < kTileSide) {
      tokens[row] =
          row < range.count ? entry_of(routes.pairs, range.first + row) / routes.top_k : -1;
    }
    sync_block();
  }
  i32 rows[kVectorLength];
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    rows[i] = routes.pairs != 0 ? tokens[fragment_row() + i] : tile.row_of(i);
  }
  View x = input.x;
  x.address += tile.slot.group * input.matrix_stride * R::kSize;
  gather_vectors(fragment, x, input.is_aligned, tile.col + fragment_col(),
                 [&](int i) { return rows[i]; });
}

/// Gives the routing weights of the thread's fragment, and 0 past the slot's rows. The block passes
/// a barrier between their last use and the next call.
FP8RT_DEVICE const float* load_weights(const Routes& routes, const RealView& weights,
                                       const SlotTile& tile) {
  __shared__ float of_rows[kTileSide];
  if (const int row = threadIdx.x; row < kTileSide) {
    float weight = 0;
    if (row < tile.slot.rows.count) {
      const u32 pair = entry_of(routes.pairs, tile.slot.rows.first + row);
      weight = weight_of(weights, pair / routes.top_k, pair % routes.top_k);
    }
    of_rows[row] = weight;
  }
  sync_block();
  return of_rows + fragment_row();
}

}  // namespace fp8rt::portable
