// The multipliers of a square tile's rows and columns, and the codes that they give.
#pragma once

#include "portable/scaling.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

/// One for each line of the tile. An element's multiplier is its row's times its column's, which is
/// exact because one of the two is 1.
struct alignas(kAccessBytes) Multipliers {
  float of_line[2 * kTileSide];
};

FP8RT_DEVICE bool is_square(const CastOutput& out) {
  return out.block.down == kTileSide && out.block.across == kTileSide;
}

FP8RT_DEVICE float line_multiplier(const CastScaler& scaler, const CastOutput& out,
                                   const Tile& tile, float amax) {
  const Line line(tile);
  if (!line.lies_along(out.block)) return 1;
  const bool is_first = (out.block.down != kWhole || tile.down == 0) &&
                        (out.block.across != kWhole || tile.across == 0) &&
                        (!is_square(out) || threadIdx.x == 0);
  return block_multiplier(scaler, out, line.row, line.col, amax, is_first);
}

template <DType Type, DType Format>
FP8RT_DEVICE void encode(const Fragment<size_of(Type)>& fragment, const Multipliers& multipliers,
                         Fragment<1>& codes) {
  const float* of_row = multipliers.of_line + fragment_row();
  const float* of_column = multipliers.of_line + kTileSide + fragment_col();
#pragma unroll
  for (int row = 0; row < kVectorLength; ++row) {
    codes[row] = round_vector<Format>(
        [&](int col) { return value_of<Type>(fragment[row], col) * of_row[row] * of_column[col]; });
  }
}

}  // namespace fp8rt::portable
