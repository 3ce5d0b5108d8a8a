// Quantizes a square tile: the multipliers of its rows and columns, and the codes that they give.
#pragma once

#include "portable/scaling.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

/// One for each line of the tile. A scale for a square or the whole tensor is each row's.
struct alignas(kAccessBytes) Multipliers {
  float of_line[2 * kTileSide];
};

FP8RT_DEVICE bool is_square(const CastOutput& out) {
  return out.block.down == kTileSide && out.block.across == kTileSide;
}

/// Of this thread's line, in whichever output has blocks along it. It writes their scales.
FP8RT_DEVICE float line_multiplier(const CastScaler& scaler, const CastOutput& by_rows,
                                   const CastOutput& by_columns, const Tile& tile, float amax) {
  const Line line(tile);
  float multiplier = 1;
  const auto take = [&](const CastOutput& out) {
    if (out.scales.rows == 0 || !line.lies_along(out.block)) return;
    const bool is_first = (out.block.down != kWhole || tile.down == 0) &&
                          (out.block.across != kWhole || tile.across == 0) &&
                          (!is_square(out) || threadIdx.x == 0);
    multiplier = block_multiplier(scaler, out, line.row, line.col, amax, is_first);
  };
  take(by_rows);
  take(by_columns);
  return multiplier;
}

template <DType Type, DType Format>
FP8RT_DEVICE void encode(const Fragment<size_of(Type)>& fragment, const Multipliers& multipliers,
                         bool of_columns, Fragment<1>& codes) {
  const auto encode_by = [&](auto multiplier) {
#pragma unroll
    for (int row = 0; row < kVectorLength; ++row) {
      codes[row] = round_vector<Format>(
          [&](int col) { return value_of<Type>(fragment[row], col) * multiplier(row, col); });
    }
  };
  const float* own =
      multipliers.of_line + (of_columns ? kTileSide + fragment_col() : fragment_row());
  if (of_columns) {
    encode_by([&](int /*row*/, int col) { return own[col]; });
  } else {
    encode_by([&](int row, int /*col*/) { return own[row]; });
  }
}

/// Writes a tile of either output or both. `encode_as(of_columns, codes)` gives the thread's codes
/// by the multipliers of rows or of columns. It ends with a barrier.
template <class Encode>
FP8RT_DEVICE void write_tile(const CastOutput& by_rows, const CastOutput& by_columns,
                             const Tile& tile, Encode encode_as) {
  __shared__ SharedTile staged;
  const View& rows = by_rows.codes;
  const int first = rows.rows != 0 ? 0 : 1;
  const int last = by_columns.codes.rows != 0 ? 1 : 0;
  const bool same_codes = by_rows.block.down == by_rows.block.across;
  // A warp's vectors fill whole cache lines as they are.
  const bool is_direct =
      rows.col_stride == 1 && (rows.address | rows.row_stride | rows.cols) % kVectorLength == 0;
  Fragment<1> codes;
  // A loop, so that the code to encode and to store is compiled once.
#pragma unroll 1
  for (int transposed = first; transposed <= last; ++transposed) {
    if (transposed == first || !same_codes) {
      encode_as((transposed ? by_columns.block.across : by_rows.block.across) == 1, codes);
    }
    if (transposed) {
      staged.put_transposed(codes);
    } else if (is_direct) {
      for_each_vector<1, kVectorLength>(rows, place_in_tile(tile), [&](int i, Address address) {
        global<Vector<1>>(address) = codes[i];
      });
      if (last == 0) sync_block();
      continue;
    } else {
      staged.put(codes);
    }
    staged.store(transposed ? by_columns.codes.transposed() : rows,
                 transposed ? tile.transposed() : tile);
  }
}

}  // namespace fp8rt::portable
